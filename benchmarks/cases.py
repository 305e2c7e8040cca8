"""The matrix: each target and kind of source, each interface, sizes, and states of the caches."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks import peers
from benchmarks.peers import Peer, llama_cpp, mlx_lm


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    inputs: Mapping[str, str]
    """The input that each key such as `source` stands for."""
    keys: Mapping[str, Any] = field(default_factory=dict)
    peer: Peer | None = None
    through: Literal["command", "doit", "python", "inspect"] = "command"
    state: Literal["first conversion", "cold", "just installed", "nothing to do", "one layer"] = "first conversion"


LLAMA, SMOLLM = {"source": "llama"}, {"source": "smollm"}
LORA = LLAMA | {"adapters": "lora"}
BUNDLE = LLAMA | {"adapters": "mntp", "branch_adapter": "supervised"}
FOUR_BIT, QUANTIZE = {"bits": 4}, mlx_lm("-q")


def _gguf(name: str, title: str, source: str, quant: str, **rest: Any) -> Case:
    return Case(name, title, {"source": source}, {"target": "gguf", "quant": quant}, llama_cpp(quant), **rest)


CASES = [
    Case("mlx", "4.3 GB to MLX 4-bit", LLAMA, FOUR_BIT, QUANTIZE),
    Case("mlx-doit", "the same through doit", LLAMA, FOUR_BIT, QUANTIZE, "doit"),
    Case("mlx-python", "the same through Python", LLAMA, FOUR_BIT, QUANTIZE, "python"),
    Case("mlx-cold", "the same, source not in the page cache", LLAMA, FOUR_BIT, QUANTIZE, state="cold"),
    Case("mlx-installed", "the same, first run after installing", LLAMA, FOUR_BIT, QUANTIZE, state="just installed"),
    Case(
        "mlx-nothing",
        "the same, nothing to do, through doit",
        LLAMA,
        FOUR_BIT,
        peers.DOIT_VERSION,
        "doit",
        "nothing to do",
    ),
    *(
        Case(f"mlx-{bits}bit", f"4.3 GB to MLX {bits}-bit", LLAMA, {"bits": bits}, mlx_lm(f"-q --q-bits {bits}"))
        for bits in (2, 3, 5, 6, 8)
    ),
    *(
        Case(f"mlx-{mode}", f"4.3 GB to MLX {mode}", LLAMA, {"mode": mode}, mlx_lm(f"-q --q-mode {mode}"))
        for mode in ("mxfp4", "nvfp4", "mxfp8")
    ),
    Case("mlx-search", "4.3 GB to MLX 4-bit, `fit = search`", LLAMA, {"bits": 4, "fit": "search"}, QUANTIZE),
    Case("mlx-plain", "4.3 GB to MLX, not quantized", LLAMA, {}, mlx_lm("")),
    Case("mlx-tiny", "56 MB to MLX 4-bit", {"source": "tiny"}, FOUR_BIT, QUANTIZE),
    Case("mlx-smollm", "SmolLM2-135M to MLX 4-bit", SMOLLM, FOUR_BIT, QUANTIZE, "doit"),
    Case(
        "mlx-smollm-installed",
        "the same, first run after installing",
        SMOLLM,
        FOUR_BIT,
        QUANTIZE,
        "doit",
        "just installed",
    ),
    Case("mlx-x10", "43 GB (sparse) to MLX 4-bit", {"source": "llama-x10"}, FOUR_BIT, QUANTIZE),
    Case("mlx-odd", "2.2 GB of F16 at odd widths to MLX 4-bit", {"source": "odd"}, FOUR_BIT, QUANTIZE),
    Case("mlx-experts", "4.1 GB of experts to MLX 4-bit", {"source": "experts"}, FOUR_BIT, QUANTIZE),
    Case("mlx-many", "20,000 tensors of 64 KB to MLX 4-bit", {"source": "many"}, FOUR_BIT, QUANTIZE),
    Case(
        "muse",
        "4.1 GB MetaEncoder to 4-bit and 8-bit",
        {"source": "muse"},
        {"bits": [4, 8]},
        peers.META_ENCODER,
        "doit",
    ),
    Case("gpt-oss", "4.2 GB gpt-oss to MXFP4-Q4", {"source": "gpt-oss"}, FOUR_BIT, QUANTIZE),
    Case(
        "dequantize", "MLX 4-bit to 4.3 GB of BF16", {"source": "llama-4bit"}, {"target": "safetensors"}, mlx_lm("-d")
    ),
    Case("lora-mlx", "4.3 GB and an adapter to MLX 4-bit", LORA, FOUR_BIT, peers.PEFT_THEN_MLX),
    Case("lora", "4.3 GB and an adapter to safetensors", LORA, {"target": "safetensors"}, peers.PEFT, "python"),
    Case("llm2vec", "4.3 GB to an LLM2Vec bundle", BUNDLE, {"target": "llm2vec"}, peers.LLM2VEC, "doit"),
    Case(
        "llm2vec-layer", "the same, one adapter layer changed", BUNDLE, {"target": "llm2vec"}, None, "doit", "one layer"
    ),
    Case("h3", "4.3 GB of H3 to 4-bit", {"source": "h3"}, {"target": "h3", "bits": 4}),
    Case("dflash", "2.1 GB DFlash drafter to 4-bit", {"source": "dflash"}, {"target": "dflash", "bits": 4}),
    _gguf("gguf", "4.3 GB to GGUF Q4_K_M", "llama", "Q4_K_M"),
    _gguf("gguf-installed", "the same, first run after installing", "llama", "Q4_K_M", state="just installed"),
    _gguf("gguf-q8", "4.3 GB to GGUF Q8_0", "llama", "Q8_0", through="python"),
    _gguf("gguf-smollm", "SmolLM2-135M to GGUF Q4_K_M", "smollm", "Q4_K_M", through="doit"),
    _gguf("gguf-odd", "2.2 GB of F16 at odd widths to GGUF Q5_K_M", "odd", "Q5_K_M"),
    Case(
        "inspect", "`inspect` of gpt-oss-120b (sparse)", {"source": "gpt-oss-120b"}, {}, peers.DOIT_VERSION, "inspect"
    ),
]
