"""The flags of mlx_lm.convert and mlx_vlm.convert, as our keys."""

from argparse import ArgumentParser, Namespace
from typing import Any

from convlib.errors import ConvlibError

SAME_MEANING = {"hf_path": "source", "mlx_path": "output", "quant_predicate": "preset"}
NEED_QUANTIZE = {"q_bits": "bits", "q_group_size": "group_size", "q_mode": "mode"}


def add_peer_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("as in mlx_lm.convert")
    group.add_argument(
        "--hf-path", "--model", metavar="SOURCE", help="the source; the output is then mlx_model unless set"
    )
    for name, key in {**SAME_MEANING, **NEED_QUANTIZE}.items():
        if name != "hf_path":
            group.add_argument(f"--{name.replace('_', '-')}", metavar=key.upper(), help=f"--{key.replace('_', '-')}")
    group.add_argument("-q", "--quantize", action="store_true", help="quantize; 4-bit affine unless set")
    group.add_argument("-d", "--dequantize", action="store_true", help="do not quantize")
    group.add_argument("--upload-repo", help="refused: run `hf upload` on the finished folder")
    group.add_argument("--trust-remote-code", action="store_true", help="no effect: a model's own code never runs")


def with_peer_keys(keys: dict[str, Any], flags: Namespace) -> dict[str, Any]:
    typed = {name: value for name, value in vars(flags).items() if value is not None}
    if "upload_repo" in typed:
        raise ConvlibError(
            "convlib does not upload. Leave out --upload-repo, and run `hf upload` on the finished folder."
        )
    peer = {key: typed[name] for name, key in {**SAME_MEANING, **NEED_QUANTIZE}.items() if name in typed}
    if not flags.quantize and (idle := [name for name in (*NEED_QUANTIZE, "quant_predicate") if name in typed]):
        # The peers ignore these without -q, which is rarely what was meant.
        raise ConvlibError(f"--{idle[0].replace('_', '-')} takes effect only with -q. Add -q, or leave it out.")
    if twice := sorted(peer.keys() & keys.keys()):
        raise ConvlibError(f"{twice[0]} is given twice, under two names. Keep one.")
    keys = keys | peer
    quantizing = keys.keys() & {"bits", "mode", "preset"}
    if flags.dequantize and (flags.quantize or quantizing):
        raise ConvlibError("-d asks for no quantization, and another flag asks for one. Keep one.")
    if flags.quantize:
        keys.setdefault("mode", "affine")
    return {"output": "mlx_model", **keys} if "hf_path" in typed else keys
