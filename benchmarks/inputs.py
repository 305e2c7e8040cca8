"""The benchmarks' inputs, each generated on first use."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks import dflash, gpt_oss, h3, llama, muse_glimmer
from benchmarks.checkpoints import write_checkpoint, write_file
from convlib.files import SETTLE_NS
from convlib.tasks import convert

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Maker = Callable[[Path], object]


def prepared(work: Path, name: str) -> Path:
    folder = work / "inputs" / name
    if not (marker := folder.with_name(f"{name}.ready")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        MAKERS[name](folder)
        marker.touch()
        # A download is rarely seconds old, and convlib checks such a file twice.
        time.sleep(SETTLE_NS / 1e9)
    return folder


def _copy_smollm(folder: Path, *patterns: str) -> None:
    snapshot = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    for path in (path for pattern in patterns for path in snapshot.glob(pattern) if path.is_file()):
        shutil.copyfile(path, folder / path.name)


def _language_model(module: Any, config: dict[str, Any], dtype: Any = lambda _: "BF16", **layout: Any) -> Maker:
    def make(folder: Path) -> None:
        write_checkpoint(folder, config, module.shapes(config), dtype, **layout)
        _copy_smollm(folder, "tokenizer*.json")

    return make


def _adapter(prefix: str, seed: int, dtype: str) -> Maker:
    def make(folder: Path) -> None:
        shapes = llama.adapter_shapes(llama.shapes(llama.config()), 16, prefix)
        write_file(folder / "adapter_model.safetensors", shapes, lambda _: dtype, seed=seed)
        (folder / "adapter_config.json").write_text(json.dumps(llama.adapter_config(16)))

    return make


def _quantized(folder: Path) -> None:
    convert(prepared(folder.parents[1], "llama"), bits=4, output=folder)


_TINY = llama.config(hidden_size=256, intermediate_size=512, num_hidden_layers=2, head_dim=32, num_attention_heads=16)
# Widths that are no power of two, F16, one shard, and many thin layers.
_ODD = llama.config(
    hidden_size=1728,
    intermediate_size=4672,
    num_hidden_layers=29,
    num_attention_heads=18,
    num_key_value_heads=6,
    head_dim=96,
    vocab_size=50021,
    torch_dtype="float16",
)
_MANY = llama.experts_config(hidden_size=256, moe_intermediate_size=128, num_hidden_layers=51, head_dim=32)

MAKERS: dict[str, Maker] = {
    "tiny": _language_model(llama, _TINY, shards=1),
    "smollm": lambda folder: _copy_smollm(folder, "*"),
    "llama": _language_model(llama, llama.config()),
    "llama-4bit": _quantized,
    "llama-x10": _language_model(llama, llama.config(num_hidden_layers=97), shards=10, sparse=True),
    "odd": _language_model(llama, _ODD, lambda _: "F16", shards=1),
    "experts": _language_model(llama, llama.experts_config()),
    "many": _language_model(llama, _MANY),
    "muse": _language_model(muse_glimmer, muse_glimmer.config(3, 3, text={"vocab_size": 32768})),
    "gpt-oss": _language_model(gpt_oss, gpt_oss.config("20b", num_hidden_layers=4), gpt_oss.dtype),
    "gpt-oss-120b": _language_model(gpt_oss, gpt_oss.config(), gpt_oss.dtype, shards=15, sparse=True),
    "h3": _language_model(h3, h3.config(num_layers=2), h3.dtype),
    "dflash": _language_model(dflash, dflash.config(), shards=1),
    "lora": _adapter("base_model.model.model.", 1, "F32"),
    "mntp": _adapter("base_model.model.", 2, "BF16"),
    "supervised": _adapter("base_model.model.", 3, "F32"),
}
