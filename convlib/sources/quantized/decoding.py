"""Turning recognised weights into lazy tensors of floats."""

from collections import Counter

from convlib.sources.quantized.fp8 import EXPONENT_TYPES, scale_grid
from convlib.sources.quantized.packing import Packing
from convlib.sources.quantized.schemes import FP8, MLX, PackedWeight, Tensors
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import decode
from convlib.tensor.fp8 import scaled_fp8
from convlib.tensor.layout import reinterpret, reshape, transpose
from convlib.tensor.mlx_encoding import mlx_encoding


def decoded_tensors(tensors: Tensors, packing: Packing) -> dict[str, Tensor]:
    """Each packed weight takes the place of its codes."""
    by_codes = {weight.parts[0]: weight for weight in packing.weights}
    spent = packing.spent
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if name not in spent and tensor.dtype in FLOATS:
            sizes[tensor.dtype] += tensor.size
    usual = max(FLOATS, key=lambda dtype: sizes[dtype])
    result = {}
    for name, tensor in tensors.items():
        if weight := by_codes.get(name):
            result[weight.name] = _decoded(weight, [tensors[part] for part in weight.parts], usual)
        elif name not in spent:
            result[name] = tensor
    return result


def _decoded(weight: PackedWeight, parts: list[Tensor], usual: str) -> Tensor:
    scheme, (codes, scales, *_) = weight.scheme, parts
    if scheme.format == MLX:
        encoding = mlx_encoding(scheme.mode, scheme.bits, scheme.group_size)
        return decode(parts, encoding, weight.shape[-1], scales.dtype if scheme.mode == "affine" else "BF16")
    if scheme.format == FP8:
        is_mx = scheme.mode == "e4m3" and weight.block == (1, 32) and scales.dtype in EXPONENT_TYPES
        if is_mx and scales.size * 32 == codes.size:
            return _microscaled("mxfp8", weight, codes, scales)
        return scaled_fp8(codes, reshape(scales, scale_grid(codes, scales)), weight.block, usual)
    values = _microscaled("mxfp4", weight, codes, scales)
    # transformers keeps plain experts as [experts, in, out], and packed ones the other way round.
    is_experts = weight.parts[0].endswith("_blocks") and len(values.shape) == 3
    return transpose(values, (0, 2, 1)) if is_experts else values


def _microscaled(mode: str, weight: PackedWeight, codes: Tensor, scales: Tensor) -> Tensor:
    """Hugging Face's bytes are MLX's, under other types. BF16 holds every value exactly."""
    rows = weight.shape[:-1]
    parts = reinterpret(reshape(codes, (*rows, -1)), "U32"), reinterpret(reshape(scales, (*rows, -1)), "U8")
    return decode(parts, mlx_encoding(mode), weight.shape[-1], "BF16")
