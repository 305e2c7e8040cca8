"""The two steps that convlib replaces, and a summary of a GGUF file that gguf-py reads."""

import json
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from gguf import GGUFReader, ReaderTensor
from xxhash import xxh3_64_hexdigest

from benchmarks.converter_sweep.forks import Failed, forget_gguf

PRESETS = ("Q4_K_M", "IQ4_XS")
SPLITTING = "qwen2"

Summary = dict[str, dict[str, str]]
"""Under "keys", each key's type and value. Under "tensors", each tensor's type, shape and digest."""


def run_converter(converter: Path, folder: Path, output: Path, *flags: str) -> None:
    """This takes over the process, so call it in a fork."""
    forget_gguf()
    sys.path[:0] = [str(converter), str(converter / "gguf-py")]
    base: Any = import_module("conversion.base")
    # It knows a BPE tokenizer by a hash of sample ids, which only a real vocabulary has.
    base.TextModel.get_vocab_base_pre = lambda *_: "bert-bge" if (folder / "vocab.txt").exists() else SPLITTING
    # It is written for transformers 4, which kept two settings that version 5 drops as it reads them.
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "gpt_neox":
        settings = base.ModelBase.load_hparams(folder, False) | {"rotary_pct": config["rotary_pct"]}
        base.ModelBase.load_hparams = staticmethod(lambda *_, **__: dict(settings))
    if config["model_type"] == "deepseek_v32":
        tokenizer_class: Any = import_module("transformers").PreTrainedTokenizerFast
        tokenizer_class.add_bos_token = True
    sys.argv = [str(converter / "convert_hf_to_gguf.py"), str(folder), "--outfile", str(output), *flags]
    if config["model_type"] == "mimo_v2_flash":
        # It counts on three layers for multi-token prediction, which this checkpoint lacks, as fine-tunes do.
        sys.argv.append("--no-mtp")
    runpy.run_path(sys.argv[0], run_name="__main__")


def quantized(program: Path, source: Path, preset: str) -> Summary:
    output = source.with_name(f"{preset}.gguf")
    # It refuses experts that are MXFP4 already unless it is told to keep them, as convlib does.
    has_mxfp4 = any(tensor.tensor_type.name == "MXFP4" for tensor in GGUFReader(source).tensors)
    keeping = ["--tensor-type", "_exps=mxfp4"] if has_mxfp4 else []
    command = [str(program), *keeping, str(source), str(output), preset, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        complaints = [line for line in done.stderr.splitlines() if "failed" in line or "error" in line]
        said = complaints[0] if complaints else done.stderr[-200:]
        raise Failed(f"llama-quantize: {said.rpartition('/')[2]:.200}")
    return summary(output)


def summary(path: Path) -> Summary:
    reader = GGUFReader(path)
    keys = {}
    for name, field in reader.fields.items():
        text = repr(field.contents())
        shown = text if len(text) < 80 else f"{text:.40}... {xxh3_64_hexdigest(text.encode())}"
        keys[name] = f"{' of '.join(type.name for type in field.types)} {shown}"
    tensors = {
        tensor.name: f"{tensor.tensor_type.name} {_shape(tensor.shape.tolist())} {_digest(tensor)}"
        for tensor in reader.tensors
    }
    return {"keys": keys, "tensors": tensors}


def _shape(sizes: list[int]) -> str:
    """ggml has four axes, and llama-quantize does not write those of size 1 at the end."""
    return "x".join(map(str, [*sizes, 1, 1, 1][:4]))


def _digest(tensor: ReaderTensor) -> str:
    return xxh3_64_hexdigest(tensor.data.tobytes())
