"""Encoding the codebook types, and weighing their errors."""

import gguf
import numpy as np

from convlib.tensor.codebook_encoding import encode_codebook


def empty_blocks(shape, type):
    return np.full(gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[type]), 0xA5, np.uint8)


def encoded(values, type, importance=None):
    blocks = empty_blocks(values.shape, type)
    assert encode_codebook(type, values, importance, blocks)
    return blocks


def _ggml_weights(values, type, importance):
    """What ggml's own search weighs squared errors by."""
    squares = np.square(values, dtype=np.float64)
    mean_square = squares.reshape(-1, 256).mean(axis=1).repeat(256).reshape(values.shape)
    if importance is None:
        return squares + mean_square / 2 if type == "IQ2_S" else squares
    return importance * np.sqrt(squares + (mean_square if type in ("IQ2_XS", "IQ2_XXS") else 2 * mean_square))


def weighted_errors(decoded, values, type, importance):
    """The sum of squared errors under the bare importance, then under ggml's weights."""
    squares = np.square(decoded - values.astype(np.float64))
    weightings = 1 if importance is None else importance, _ggml_weights(values, type, importance)
    return np.array([(weights * squares).sum() for weights in weightings])
