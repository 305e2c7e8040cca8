"""The codebook encoders beside ggml's, on SmolLM2's weights: `PYTHONPATH=. python benchmarks/codebooks.py`.

For each type: CPU rates, ratios of weighted error over the tensors, and how far each model strays from the BF16 one.
It needs the `oracles` extra, and llama.cpp on PATH.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import quality_texts
import torch
from quality import CONTEXT, MODEL, Judge
from transformers import AutoTokenizer

from convlib.kernels.codebooks.types import CODEBOOKS
from tests.support.codebooks import encoded, weighted_errors
from tests.support.libggml import ggml_decode, ggml_encode
from tests.support.oracles import need_hub_model

CALIBRATION_TOKENS = 2048
Matrices = dict[str, tuple[np.ndarray, np.ndarray]]
"""Weights by name, each with the importance of its columns."""


def calibrated(model: Any, layers: range) -> Matrices:
    """The projections of some layers. Rows of 576 are joined in fours, to divide into blocks."""
    matrices: Matrices = {}

    def record(name: str, module: Any, inputs: tuple[torch.Tensor]) -> None:
        importance = inputs[0].square().mean(dim=(0, 1)).numpy()
        importance = np.tile(importance, 256 // math.gcd(256, len(importance)))
        matrices[f"{name}.weight"] = module.weight.numpy().reshape(-1, len(importance)).copy(), importance

    hooks = [
        module.register_forward_pre_hook(partial(record, name))
        for layer in layers
        for name, module in model.model.layers[layer].named_modules(prefix=f"model.layers.{layer}")
        if isinstance(module, torch.nn.Linear)
    ]
    tokens = AutoTokenizer.from_pretrained(model.name_or_path)(quality_texts.calibration()).input_ids
    model.model(torch.tensor(tokens[:CALIBRATION_TOKENS]).view(-1, CONTEXT))
    for hook in hooks:
        hook.remove()
    return matrices


def measure(
    encode: Callable[..., np.ndarray], type: str, matrices: Matrices, judge: Judge
) -> tuple[float, np.ndarray, float]:
    """Millions of weights a second, both errors of each tensor, and the model's mean KL divergence."""
    # The first call sets up tables, or compiles.
    encode(np.ones((1, 256), np.float32), type, np.ones(256, np.float32))
    seconds, errors, weights = 0.0, [], {}
    for name, (values, importance) in matrices.items():
        start = time.process_time()
        blocks = encode(values, type, importance)
        seconds += time.process_time() - start
        decoded = ggml_decode(blocks, type)
        errors.append(weighted_errors(decoded, values, type, importance))
        weights[name] = decoded.reshape(judge.model.get_parameter(name).shape)
    divergences = judge.divergence(iter(weights.items()))
    rate = sum(weight.size for weight in weights.values()) / seconds / 1e6
    return rate, np.array(errors), sum(divergences.values()) / len(divergences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(CODEBOOKS))
    parser.add_argument("--every", type=int, default=3, help="quantize one layer in so many")
    parser.add_argument("--tokens", type=int, default=512, help="of each text")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    judge = Judge(need_hub_model(MODEL), quality_texts.testing(), arguments.tokens)
    layers = range(arguments.every // 2, judge.model.config.num_hidden_layers, arguments.every)
    matrices = calibrated(judge.model, layers)
    print("| Type | ggml, M/s | convlib, M/s | Speed-up | Error, median | Error, worst | ggml, KL | convlib, KL |")
    print(f"|---|{'--:|' * 7}")
    for type in arguments.types:
        their_rate, their_errors, their_divergence = measure(ggml_encode, type, matrices, judge)
        rate, errors, divergence = measure(encoded, type, matrices, judge)
        ratios = (errors / their_errors).max(axis=1)
        rates = f"{their_rate:.1f} | {rate:.0f} | {rate / their_rate:.0f}x"
        shares = f"{np.median(ratios):.2f} | {ratios.max():.2f}"
        print(f"| {type} | {rates} | {shares} | {their_divergence:#.3g} | {divergence:#.3g} |", flush=True)


if __name__ == "__main__":
    main()
