"""How far each quantized SmolLM2 strays from the BF16 model: `python benchmarks/quality.py`.

Every model is built by convlib, decoded by its consumer's own decoder, and run by transformers in F32, so that only the
weights differ. It needs the `oracles` extra, and llama.cpp's llama-imatrix on PATH.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
import quality_texts
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from convlib.tasks import convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
CALIBRATION_CHUNKS = 16
Weights = Iterator[tuple[str, np.ndarray]]


def candidates(imatrix: Path) -> dict[str, dict[str, Any]]:
    """Recipes by name. Each is compared with the last plain MLX one before it."""
    recipes: dict[str, dict[str, Any]] = {}
    for bits, types in ((4, ("Q4_0", "Q4_K_M")), (8, ("Q8_0",))):
        recipes[f"MLX {bits}-bit"] = {"bits": bits}
        recipes[f"MLX {bits}-bit, search"] = {"bits": bits, "fit": "search"}
        recipes[f"MLX {bits}-bit, imatrix"] = {"bits": bits, "imatrix": imatrix}
        for name in types:
            guided = {"imatrix": imatrix} if bits == 4 else {}
            recipes[f"GGUF {name}{', imatrix' if guided else ''}"] = {"target": "gguf", "quant": name, **guided}
    return recipes


def calibrate(source: Path, scratch: Path) -> Path:
    (model,) = convert(source, "gguf", quant="F32", output=scratch / "f32")[0].output.glob("*.gguf")
    text, imatrix = scratch / "calibration.txt", scratch / "imatrix.gguf"
    text.write_text(quality_texts.calibration(), encoding="utf-8")
    sizes = ["-c", str(CONTEXT), "--chunks", str(CALIBRATION_CHUNKS), "-t", str(torch.get_num_threads())]
    subprocess.run(["llama-imatrix", "-m", model, "-f", text, "-o", imatrix, *sizes], check=True, capture_output=True)
    return imatrix


def mlx_weights(folder: Path, rounded: bool) -> Weights:
    """Decoded in F32, as scale * code + bias. Or `rounded` to BF16 at each step, as `mx.dequantize` does by default."""
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    arrays: Any = mx.load(str(folder / "model.safetensors"))
    for path in (name.removesuffix(".scales") for name in arrays if name.endswith(".scales")):
        scales, biases = (
            arrays[f"{path}.{part}"].astype(mx.bfloat16 if rounded else mx.float32) for part in ("scales", "biases")
        )
        values = mx.dequantize(arrays[f"{path}.weight"], scales, biases, settings["group_size"], settings["bits"])
        yield f"{path}.weight", np.array(values.astype(mx.float32))


def gguf_weights(folder: Path, model: Any) -> Weights:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(next(folder.glob("*.gguf"))).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = tensors[str(names.get_name(name, try_suffixes=[".weight"]))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp interleaves the halves of each head.
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[-1]).swapaxes(1, 2)
        yield name, np.array(values).reshape(parameter.shape)


class Judge:
    """The BF16 model's predictions for some texts."""

    def __init__(self, source: Path, texts: Mapping[str, str], tokens: int) -> None:
        tokenizer = AutoTokenizer.from_pretrained(source)
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        self.chunks = {
            name: torch.tensor([tokenizer(text).input_ids[:tokens]]).split(CONTEXT, 1) for name, text in texts.items()
        }
        # Final states are a hundredth the size of the predictions that follow from them.
        self.states = {name: [self._states(chunk) for chunk in chunks] for name, chunks in self.chunks.items()}
        self.head = self.model.lm_head.weight.clone()

    def divergence(self, weights: Weights) -> dict[str, float]:
        """With these weights in the model, each text's mean KL divergence for a token, in nats."""
        for name, values in weights:
            self.model.get_parameter(name).copy_(torch.from_numpy(values))
        return {
            name: torch.cat([*map(self._chunk_divergence, chunks, self.states[name])]).mean().item()
            for name, chunks in self.chunks.items()
        }

    def _states(self, chunk: torch.Tensor) -> torch.Tensor:
        return self.model.model(chunk, use_cache=False).last_hidden_state[0]

    def _chunk_divergence(self, chunk: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        expected, found = (
            (states @ self.head.T).log_softmax(-1),
            self.model.lm_head(self._states(chunk)).log_softmax(-1),
        )
        return (expected.exp() * (expected - found)).sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    parser.add_argument("--tuning", action="store_true", help="use the texts that settings may be chosen on")
    parser.add_argument("--rounded", action="store_true", help="decode MLX weights in BF16, not in F32")
    parser.add_argument("--imatrix", type=Path, help="use this one, and skip calibration")
    parser.add_argument("--only", default="", help="measure the rows whose names match this pattern")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    texts = quality_texts.tuning() if arguments.tuning else quality_texts.testing()
    with tempfile.TemporaryDirectory() as scratch:
        recipes = candidates(arguments.imatrix or calibrate(source, Path(scratch)))
        judge, plain = Judge(source, texts, arguments.tokens), float("nan")
        print(f"| Model | MB | {' | '.join(texts)} | Mean KL | Share |\n|---|{'--:|' * (len(texts) + 3)}")
        for number, name in enumerate(name for name in recipes if re.search(arguments.only, name)):
            folder = convert(source, **recipes[name], output=Path(scratch) / str(number))[0].output
            is_gguf = "target" in recipes[name]
            found = judge.divergence(
                gguf_weights(folder, judge.model) if is_gguf else mlx_weights(folder, arguments.rounded)
            )
            mean = sum(found.values()) / len(found)
            plain = mean if recipes[name].keys() == {"bits"} else plain
            size = sum(file.stat().st_size for file in folder.glob("*.gguf" if is_gguf else "*.safetensors"))
            figures = " | ".join(f"{value:#.3g}" for value in (*found.values(), mean))
            print(f"| {name} | {size / 1e6:.1f} | {figures} | {mean / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
