"""Recognising FP8 weights, and which of them each scale multiplies."""

from collections.abc import Iterator

from convlib.sources.quantized.declared import Declared
from convlib.sources.quantized.schemes import FP8, PackedWeight, Scheme, Tensors, describe
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.dtypes import FLOATS

CODE_TYPES = ("F8_E4M3", "F8_E5M2")
EXPONENT_TYPES = ("U8", "F8_E8M0")
# Whatever its name says, each of these multiplies the codes.
SCALE_ENDINGS = ("weight_scale_inv", "weight_scale", "scale_weight", "qscale_weight", "scale")
# These calibrate an FP8 runtime's activations and KV cache, and are no part of any weight.
INPUT_SCALES = (".input_scale", ".input_scale_ub", ".scale_input", ".qscale_act", "activation_scale")
CACHE_SCALES = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", "_proj.output_scale")


def is_activation_scale(name: str, tensor: Tensor) -> bool:
    # Some models learn a vector called `q_scale`.
    return name.endswith(INPUT_SCALES) or (name.endswith(CACHE_SCALES) and tensor.size == 1)


def fp8_weights(tensors: Tensors, stated: Declared) -> Iterator[PackedWeight]:
    block = _stated_block(stated)
    for name, codes in tensors.items():
        if codes.dtype in CODE_TYPES and not name.endswith(("_scale", "_scale_inv", "_scales", ".scales")):
            yield _weight(tensors, name, block, stated.file)


def _stated_block(stated: Declared) -> tuple[int, int] | None:
    match stated.settings.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    return None


def _weight(tensors: Tensors, name: str, stated: tuple[int, int] | None, file: str) -> PackedWeight:
    codes, prefix = tensors[name], name.removesuffix("weight")
    spellings = [prefix + end for end in SCALE_ENDINGS] if prefix != name else [f"{name}_scale_inv", f"{name}_scale"]
    found = [spelling for spelling in spellings if spelling in tensors]
    block = _block(codes, tensors[found[0]], stated) if len(found) == 1 else None
    problem = None
    if not found:
        problem = (
            f"{name} is FP8, but its scales ({spellings[0]}) are in none of the files. "
            "Download the whole model, or convert the original weights."
        )
    elif len(found) > 1:
        problem = f"{name} has scales in both {found[0]} and {found[1]}. Convert the original weights."
    elif not block:
        claim = f"the {stated[0]} x {stated[1]} blocks of {file}" if stated else "any block size"
        problem = (
            f"{found[0]} is {describe(tensors[found[0]])}, which does not fit {describe(codes)} with {claim}. "
            f"Use the {file} that came with the weights."
        )
    scheme = _scheme(codes, block, stated)
    return PackedWeight(name, scheme, codes.shape, (name, *found), block or (1, 1), problem)


def scale_grid(codes: Tensor, scales: Tensor) -> Shape:
    """The scales' shape, with as many axes as the weight."""
    return (1,) * len(codes.shape) if scales.size == 1 else scales.shape + (1,) * (len(codes.shape) - len(scales.shape))


def _block(codes: Tensor, scales: Tensor, stated: tuple[int, int] | None) -> tuple[int, int] | None:
    grid = scale_grid(codes, scales)
    if scales.dtype not in (*FLOATS, *EXPONENT_TYPES) or len(grid) != len(codes.shape) or len(grid) < 2:
        return None
    if not codes.size or not scales.size or (scales.size > 1 and grid[:-2] != codes.shape[:-2]):
        return None
    (rows, columns), (down, across) = codes.shape[-2:], grid[-2:]
    # Without the config, a block is a whole side, or the one power of two that gives the count.
    block = stated or (_side(rows, down), _side(columns, across))
    if not stated and len(scales.shape) < len(grid) and down not in (1, rows):
        return None  # One scale for each of several fused matrices, whose sizes nothing here tells.
    return block if (-(-rows // block[0]), -(-columns // block[1])) == (down, across) else None


def _side(length: int, count: int) -> int:
    return length if count == 1 else 1 << (-(-length // count) - 1).bit_length()


def _scheme(codes: Tensor, block: tuple[int, int] | None, stated: tuple[int, int] | None) -> Scheme:
    mode = codes.dtype.removeprefix("F8_").lower()
    if not block:
        return Scheme(FP8, mode, 8, None, "no usable scales")
    if not stated and block[1] == codes.shape[-1] and block[0] in (1, codes.shape[-2]):
        return Scheme(FP8, mode, 8, None, "a scale for each " + ("row" if block[0] == 1 else "matrix"))
    return Scheme(FP8, mode, 8, block[1], f"blocks of {block[0]} x {block[1]}")
