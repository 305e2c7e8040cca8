"""A checkpoint that is already quantized, seen as a model of plain floats."""

from collections import Counter
from dataclasses import replace

from convlib.errors import ConvlibError, some
from convlib.model import Model
from convlib.sources.kinds import QUANTIZATION
from convlib.sources.quantized.declared import undeclared
from convlib.sources.quantized.fp8 import EXPONENT_TYPES, scale_grid
from convlib.sources.quantized.packing import Packing, recognise
from convlib.sources.quantized.schemes import FP8, MLX, PackedWeight, Tensors
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import decode
from convlib.tensor.layout import reinterpret, reshape, transpose
from convlib.tensor.mlx_encoding import mlx_encoding


def unpack(model: Model) -> Model:
    """The model with each packed weight as a tensor that decodes on demand. A plain model is returned as it is."""
    if model.gguf:
        from convlib.sources.gguf.restoring import restored

        return restored(model)
    packing = recognise(model)
    if packing.unreadable:
        raise ConvlibError(
            f"{model.origin.name} is quantized as {some(packing.unreadable)}, which convlib does not decode. "
            "Convert the original weights instead."
        )
    if packing.problems:
        raise ConvlibError(packing.problems[0])
    if not packing.weights:
        return model
    from_mlx = any(weight.scheme.format == MLX for weight in packing.weights)
    return replace(
        model,
        config=undeclared(model.config),
        tensors=decoded_tensors(model.tensors, packing),
        files={path: file for path, file in model.files.items() if path not in QUANTIZATION},
        metadata={**model.metadata, "format": "mlx"} if from_mlx else model.metadata,
        notes=(*model.notes, *_notes(model, packing)),
        packed=model,
    )


def _notes(model: Model, packing: Packing) -> list[str]:
    counts = Counter(weight.scheme for weight in packing.weights)
    schemes = "; ".join(f"{count:,} in {scheme}" for scheme, count in counts.most_common())
    notes = [
        f"{model.origin.name} has weights that are already quantized ({schemes}), so precision was already lost. "
        "Codes are kept where the output has the same encoding, and decoded elsewhere."
    ]
    if packing.activation_scales:
        notes.append(f"Left out, since only FP8 activations use them: {some(packing.activation_scales, 2)}.")
    return notes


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
        from convlib.tensor.fp8 import scaled_fp8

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
