"""The flags of each target's peers, as our keys: mlx_lm.convert, llama.cpp's converters and llama-quantize."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from convlib.errors import ConvlibError
from convlib.passes.quantize.rules import REGEX
from convlib.tensor.dtypes import LONG_NAMES

Keys = dict[str, Any]

SAME_MEANING = {"hf_path": "source", "mlx_path": "output", "quant_predicate": "preset"}
NEED_QUANTIZE = {"q_bits": "bits", "q_group_size": "group_size", "q_mode": "mode"}
FLOAT_OUTTYPES = ("auto", "f32", "f16", "bf16")
TERNARY_OUTTYPES = ("tq1_0", "tq2_0")


def add_peer_flags(target: str, parser: ArgumentParser) -> None:
    if target in _PEERS:
        _PEERS[target].add_flags(parser)


def with_peer_keys(target: str, keys: Keys, flags: Namespace) -> Keys:
    """The keys that were given as our own flags, and those that the peer's flags stand for."""
    typed = {name: value for name, value in vars(flags).items() if value is not None}
    return _PEERS[target].with_keys(keys, typed) if target in _PEERS else keys


def _joined(keys: Keys, peer: Keys) -> Keys:
    if twice := sorted(peer.keys() & keys.keys()):
        raise ConvlibError(f"{twice[0]} is given twice, under two names. Keep one.")
    return keys | peer


def _add_mlx_flags(parser: ArgumentParser) -> None:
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


def _with_mlx_keys(keys: Keys, typed: Mapping[str, Any]) -> Keys:
    if "upload_repo" in typed:
        raise ConvlibError(
            "convlib does not upload. Leave out --upload-repo, and run `hf upload` on the finished folder."
        )
    if not typed["quantize"] and (idle := [name for name in (*NEED_QUANTIZE, "quant_predicate") if name in typed]):
        # The peers ignore these without -q, which is rarely what was meant.
        raise ConvlibError(f"--{idle[0].replace('_', '-')} takes effect only with -q. Add -q, or leave it out.")
    keys = _joined(keys, {key: typed[name] for name, key in {**SAME_MEANING, **NEED_QUANTIZE}.items() if name in typed})
    quantizing = keys.keys() & {"bits", "mode", "preset"}
    if typed["dequantize"] and (typed["quantize"] or quantizing):
        raise ConvlibError("-d asks for no quantization, and another flag asks for one. Keep one.")
    if typed["quantize"]:
        keys.setdefault("mode", "affine")
    return {"output": "mlx_model", **keys} if "hf_path" in typed else keys


def _add_converter_flags(parser: ArgumentParser, outtypes: tuple[str, ...] = FLOAT_OUTTYPES) -> None:
    group = parser.add_argument_group("as in llama.cpp's converters")
    group.add_argument("--outfile", metavar="PATH", help="the file to write, or a folder for it")
    group.add_argument("--outtype", type=str.lower, choices=outtypes, help="type of the weights; auto keeps theirs")


def _outfile_keys(typed: Mapping[str, Any]) -> Keys:
    if "outfile" not in typed:
        return {}
    folder, name = os.path.split(typed["outfile"])
    if not name or os.path.isdir(os.path.expanduser(typed["outfile"])):
        return {"output": typed["outfile"]}
    return {"output": folder or ".", "file_name": name}


def _add_gguf_flags(parser: ArgumentParser) -> None:
    _add_converter_flags(parser, (*FLOAT_OUTTYPES, "q8_0", *TERNARY_OUTTYPES))
    group = parser.add_argument_group("as in llama-quantize")
    group.add_argument("--tensor-type", action="append", metavar="REGEX=TYPE", help=f"--rule {REGEX}REGEX=TYPE")


def _with_gguf_keys(keys: Keys, typed: Mapping[str, Any]) -> Keys:
    peer, outtype = _outfile_keys(typed), typed.get("outtype", "auto")
    if outtype != "auto":
        peer["quant"] = outtype
    keys = _joined(keys, peer)
    if outtype in TERNARY_OUTTYPES:
        # The converter's ternary files are not llama-quantize's presets of the same names.
        keys = {"pure": True, "token_embedding_type": "F16", "output_tensor_type": "F16", **keys}
    if "tensor_type" in typed:
        # llama-quantize lowers the case of the pattern too.
        keys["rules"] = [*keys.get("rules", ()), *(REGEX + text.lower() for text in typed["tensor_type"])]
    return keys


def _with_gguf_lora_keys(keys: Keys, typed: Mapping[str, Any]) -> Keys:
    peer, outtype = _outfile_keys(typed), typed.get("outtype", "auto")
    if outtype != "auto":
        peer["dtype"] = LONG_NAMES[outtype.upper()]
    return _joined(keys, peer)


class _Peer(NamedTuple):
    add_flags: Callable[[ArgumentParser], None]
    with_keys: Callable[[Keys, Mapping[str, Any]], Keys]


_PEERS = {
    "mlx": _Peer(_add_mlx_flags, _with_mlx_keys),
    "gguf": _Peer(_add_gguf_flags, _with_gguf_keys),
    "gguf-lora": _Peer(_add_converter_flags, _with_gguf_lora_keys),
}
