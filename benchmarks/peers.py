"""The commands that people run today. Each function gives the steps that turn a source into `out`."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import Command

MERGE = """
import sys, torch, peft, transformers
base, adapter, merged = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
transformers.AutoTokenizer.from_pretrained(base).save_pretrained(merged)
"""


class Unavailable(Exception):
    """The peer is not installed here."""


@dataclass(frozen=True)
class Tools:
    mlx_python: Path
    """An interpreter with mlx-lm and mlx-vlm but no torch, which would slow their start."""
    scripts: Path | None
    """A folder with the one-off scripts that some targets replace."""

    def script(self, name: str) -> Path:
        if not self.scripts:
            raise Unavailable(f"{name} needs --scripts")
        return self.scripts / name


@dataclass(frozen=True)
class Peer:
    name: str
    steps: Callable[[Tools, Mapping[str, Path]], list[Command]]
    """Given the inputs by key: `source`, and any adapters."""


def _mlx_lm(tools: Tools, source: object, flags: str) -> Command:
    return [tools.mlx_python, "-m", "mlx_lm", "convert", "--hf-path", source, "--mlx-path", "out", *flags.split()]


def mlx_lm(flags: str) -> Peer:
    return Peer("mlx_lm.convert", lambda tools, given: [_mlx_lm(tools, given["source"], flags)])


def _merge(given: Mapping[str, Path], into: str) -> Command:
    return [sys.executable, "-c", MERGE, given["source"], given["adapters"], into]


def _converter(source: Path, kind: str, into: str) -> Command:
    if not (tree := os.environ.get("LLAMA_CPP_SOURCE")):
        raise Unavailable("needs LLAMA_CPP_SOURCE")
    return [sys.executable, Path(tree, "convert_hf_to_gguf.py"), source, "--outtype", kind, "--outfile", into]


def llama_cpp(quant: str) -> Peer:
    def steps(tools: Tools, given: Mapping[str, Path]) -> list[Command]:
        if quant in ("Q8_0", "F16", "BF16"):
            return [_converter(given["source"], quant.lower(), "out.gguf")]
        if not shutil.which("llama-quantize"):
            raise Unavailable("needs llama-quantize")
        quantize = ["llama-quantize", "wide.gguf", "out.gguf", quant, os.cpu_count()]
        return [_converter(given["source"], "bf16", "wide.gguf"), quantize]

    return Peer("llama.cpp", steps)


def _meta_encoder(tools: Tools, given: Mapping[str, Path]) -> list[Command]:
    script = tools.script("meta_encoder_mlx.py")
    return [[tools.mlx_python, script, "--source", given["source"], "--output", "out", "--revision", "main"]]


def _llm2vec(tools: Tools, given: Mapping[str, Path]) -> list[Command]:
    adapters = ["--mntp-adapter", given["adapters"], "--supervised-adapter", given["branch_adapter"]]
    start = [sys.executable, tools.script("llm2vec_layer_gguf.py"), "--base", given["source"], *adapters]
    parts = [["--embedding"], ["--final-norm"], *(["--layer", str(number)] for number in range(8))]
    return [[*start, *part, "--output", f"{number}.gguf"] for number, part in enumerate(parts)]


PEFT = Peer("PEFT", lambda _, given: [_merge(given, "out")])
PEFT_THEN_MLX = Peer(
    "PEFT + mlx_lm.convert", lambda tools, given: [_merge(given, "wide"), _mlx_lm(tools, "wide", "-q")]
)
META_ENCODER = Peer("one-off script", _meta_encoder)
LLM2VEC = Peer("one-off script", _llm2vec)
DOIT_VERSION = Peer("doit --version", lambda *_: [[Path(sys.executable).with_name("doit"), "--version"]])
