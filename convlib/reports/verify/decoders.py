"""Stored weights as their consumers decode them, and how much error each encoding explains.

Our own decoders are not used here, so a fault that our encoder and decoder share still shows. Q1_0, which gguf-py
lacks, is the exception.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from convlib.tensor.dtypes import LONG_NAMES
from convlib.tensor.encoding import Encoding
from convlib.tensor.ggml_encoding import GgmlEncoding, dequantize
from convlib.tensor.mlx_encoding import MlxEncoding

HALF_FLOAT_STEP = 2.0**-24


@dataclass(frozen=True)
class Decoder:
    """The error explained is `share` of each group's largest magnitude, plus `floor` for scales that underflow."""

    label: str
    decode: Callable[[Sequence[np.ndarray]], np.ndarray]
    """From matrices in C order, one for each part, to F32."""
    group: int
    share: float
    floor: float


def plain_decoder(dtype: str) -> Decoder:
    share, floor = {"BF16": (2.0**-8, 1e-38), "F16": (2.0**-11, HALF_FLOAT_STEP)}.get(dtype, (2.0**-24, 1e-38))
    return Decoder(dtype, lambda parts: parts[0].astype(np.float32), 1, share, floor)


def packed_decoder(encoding: Encoding, dtype: str) -> Decoder | None:
    """None for a plugin's own encoding, whose consumer is unknown."""
    if isinstance(encoding, MlxEncoding):
        floats = {"mxfp4": (0.3, 1e-38), "nvfp4": (0.3, 6 * 2.0**-10), "mxfp8": (0.13, 1e-38)}
        bounds = floats.get(encoding.mode) or _even_steps(encoding.bits, 1)
        kind = f"{encoding.bits}-bit/{encoding.group_size}" if encoding.mode == "affine" else encoding.mode
        return Decoder(kind, partial(_mlx_decode, encoding, dtype), encoding.group_size, *bounds)
    if isinstance(encoding, GgmlEncoding):
        label, size = encoding.type, encoding.block_size
        return Decoder(label, partial(_ggml_decode, encoding), size, *_ggml_bounds(encoding.type))
    return None


def _ggml_bounds(type: str) -> tuple[float, float]:
    if type in ("MXFP4", "NVFP4"):
        return 0.3, 1e-38
    if type in ("TQ1_0", "TQ2_0", "Q1_0"):
        # These fit nothing, and may be off by half of the largest magnitude.
        return 0.5, HALF_FLOAT_STEP
    bits = int(type.removeprefix("I")[1])
    # The K and IQ types scale their scales, by up to 128.
    share, floor = _even_steps(bits, 128 if type.endswith("_K") or type.startswith("IQ") else 1)
    # With so few bits a whole step would excuse anything. Evenly spread values come nearest to these.
    return {1: 0.4, 2: 0.31, 3: 0.2}.get(bits, share), floor


def _even_steps(bits: int, reach: int) -> tuple[float, float]:
    """A whole step, which a clipped value can be off by, plus a BF16 scale's rounding. Real errors are a quarter."""
    return min(2 / (2**bits - 1) + 2.0**-8, 0.45), 2**bits * reach * HALF_FLOAT_STEP


def _mlx_decode(encoding: MlxEncoding, dtype: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    import mlx.core as mx

    codes, scales, *biases = (mx.array(p.view(f"u{p.itemsize}")).view(getattr(mx, p.dtype.name)) for p in parts)
    settings = (encoding.group_size, encoding.bits, encoding.mode)
    values = mx.dequantize(
        codes, scales, biases[0] if biases else None, *settings, dtype=getattr(mx, LONG_NAMES[dtype])
    )
    return np.array(values.astype(mx.float32), copy=False)


def _ggml_decode(encoding: GgmlEncoding, parts: Sequence[np.ndarray]) -> np.ndarray:
    return dequantize(encoding.type, parts[0].reshape(-1, encoding.block_bytes)).reshape(len(parts[0]), -1)
