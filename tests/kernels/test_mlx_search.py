import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from convlib.tensor.dtypes import FLOATS, SHORT_NAMES, numpy_dtype
from convlib.tensor.mlx_encoding import MODES, mlx_encoding
from tests.support.mlx_weights import assert_same_bits, hard_weights, many_hard_groups, mlx_parts, mlx_values, our_parts

WIDTHS, SIZES = MODES["affine"]


def group_errors(weights, parts, encoding, importance):
    """Each group's weighted squared error: with exact arithmetic, and as `mx.dequantize` rounds."""
    packed, scales, biases = parts
    codes = mlx_values([packed, np.ones(scales.shape, "f4"), np.zeros(scales.shape, "f4")], encoding, "F32")
    scale, bias = (np.repeat(part.astype(np.float64), encoding.group_size, axis=-1) for part in (scales, biases))
    decoded = [codes * scale + bias, mlx_values(parts, encoding, SHORT_NAMES[weights.dtype.name]).astype(np.float64)]
    squares = (np.array(decoded) - weights.astype(np.float64)) ** 2 * (1 if importance is None else importance)
    return squares.reshape(2, -1, encoding.group_size).sum(axis=-1)


def searched_and_plain(weights, encoding, importance):
    fits = our_parts(weights, encoding, importance), mlx_parts(weights, encoding)
    return [group_errors(weights, parts, encoding, importance) for parts in fits]


@st.composite
def importances(draw, columns):
    """None, or values of any size and spread, some or most of them zero."""
    if draw(st.booleans()):
        return None
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = random.lognormal(0, draw(st.sampled_from([0.5, 2, 5])), columns) * 10.0 ** draw(st.integers(-20, 10))
    return (values * (random.random(columns) >= draw(st.sampled_from([0, 0.3, 0.97])))).astype(np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
@given(bits=st.sampled_from(WIDTHS), size=st.sampled_from(SIZES), data=st.data())
def test_no_group_is_worse_than_with_mlxs_fit(bits, dtype, size, data):
    weights = data.draw(hard_weights(size, dtype))
    importance = data.draw(importances(weights.shape[1]))
    searched, plain = searched_and_plain(weights, mlx_encoding("affine", bits, size, "search"), importance)
    assert (searched <= plain).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize(("size", "spread"), [(32, 0), (64, 5), (128, 1)])
def test_none_of_thousands_of_hard_groups_is_worse(bits, dtype, size, spread):
    weights = many_hard_groups(size, dtype)
    importance = np.random.default_rng(0).lognormal(0, spread, weights.shape[1]).astype(np.float32) if spread else None
    searched, plain = searched_and_plain(weights, mlx_encoding("affine", bits, size, "search"), importance)
    assert (searched <= plain).all()


@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
@pytest.mark.parametrize(("bits", "share"), [(2, 0.75), (3, 0.8), (4, 0.85), (5, 0.87), (6, 0.85), (8, 0.6)])
def test_the_search_lowers_the_error(bits, share, size):
    weights = np.random.default_rng(0).normal(0, size, (64, 512)).astype(numpy_dtype("BF16"))
    searched, plain = searched_and_plain(weights, mlx_encoding(bits=bits, fit="search"), None)
    assert searched[0].sum() < share * plain[0].sum()


def test_importance_moves_the_error_off_the_columns_that_matter():
    random = np.random.default_rng(1)
    weights = random.normal(size=(64, 576)).astype(numpy_dtype("BF16"))
    importance = random.lognormal(0, 2, 576).astype(np.float32)
    encoding = mlx_encoding(fit="search")
    guided, blind = (our_parts(weights, encoding, given) for given in (importance, None))
    errors = [group_errors(weights, parts, encoding, importance)[0].sum() for parts in (guided, blind)]
    assert errors[0] < 0.5 * errors[1]


def test_columns_that_calibration_never_reached_are_not_thrown_away():
    weights = np.random.default_rng(2).normal(size=(256, 128)).astype(np.float32)
    importance = np.zeros(128, np.float32)
    importance[[3, 40, 70, 71, 72]] = 1, 1e-3, 5, 5, 1e-6
    encoding = mlx_encoding(fit="search")
    error = np.abs(mlx_values(our_parts(weights, encoding, importance), encoding, "F32") - weights)
    assert (error.reshape(-1, 64).max(axis=1) < 3 / 15 * np.ptp(weights.reshape(-1, 64), axis=1)).all()


def test_each_expert_has_its_own_importance():
    random = np.random.default_rng(3)
    weights = random.normal(size=(3, 5, 128)).astype(np.float32)
    importance = random.lognormal(0, 2, (3, 128)).astype(np.float32)
    encoding = mlx_encoding(fit="search")
    together = our_parts(weights, encoding, importance)
    for expert in range(3):
        for part, alone in zip(together, our_parts(weights[expert], encoding, importance[expert]), strict=True):
            assert_same_bits(part[expert], alone)
