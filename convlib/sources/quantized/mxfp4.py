"""Recognising Hugging Face's MXFP4: blocks of 32 codes in 16 bytes, each with a byte of exponent."""

from collections.abc import Iterator

from convlib.sources.quantized.schemes import HUGGING_FACE, PackedWeight, Scheme, Tensors, describe

MXFP4 = Scheme(HUGGING_FACE, "mxfp4", 4, 32)


def mxfp4_weights(tensors: Tensors) -> Iterator[PackedWeight]:
    yield from _in_blocks(tensors)
    yield from _in_rows(tensors)


def _in_rows(tensors: Tensors) -> Iterator[PackedWeight]:
    """DeepSeek's spelling: a matrix of I8 under the weight's own name, and its exponents in `scale`."""
    for name, codes in tensors.items():
        if codes.dtype != "I8" or len(codes.shape) != 2 or not name.endswith(".weight"):
            continue
        (rows, pairs), scales_name = codes.shape, name.removesuffix("weight") + "scale"
        scales = tensors.get(scales_name)
        if scales and scales.dtype in ("U8", "F8_E8M0") and scales.shape == (rows, pairs / 16):
            yield PackedWeight(name, MXFP4, (rows, 2 * pairs), (name, scales_name))


def _in_blocks(tensors: Tensors) -> Iterator[PackedWeight]:
    """gpt-oss's spelling: U8 `_blocks`, beside their exponents in `_scales`."""
    for name, blocks in tensors.items():
        # OpenAI's own checkpoints have a dot in place of the underscore.
        if blocks.dtype != "U8" or not name.endswith(("_blocks", ".blocks")) or len(blocks.shape) < 3:
            continue
        scales_name = name.removesuffix("blocks") + "scales"
        scales, problem = tensors.get(scales_name), None
        if not scales:
            problem = f"{name} holds MXFP4 codes, but {scales_name} is missing. Download the whole model again."
        elif scales.dtype not in ("U8", "F8_E8M0") or blocks.shape != (*scales.shape, 16):
            problem = (
                f"{name} is {describe(blocks)} and its scales are {describe(scales)}, "
                "but MXFP4 has one byte of scale for 16 bytes of codes. Download the model again."
            )
        shape = (*blocks.shape[:-2], 2 * blocks.shape[-2] * blocks.shape[-1])
        parts = (name, scales_name) if scales else (name,)
        yield PackedWeight(name[: -len("_blocks")], MXFP4, shape, parts, problem=problem)
