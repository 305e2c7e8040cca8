"""Weights that are hard to quantize, and MLX's own answers for them."""

from functools import cache

import numpy as np
from hypothesis import strategies as st

from convlib.tensor.dtypes import LONG_NAMES, SHORT_NAMES, numpy_dtype
from convlib.tensor.encoding import encode
from convlib.tensor.stored import constant
from tests.support.oracles import need_module

# The exponents of each type's least subnormal, and of a size at which no group's range overflows.
EXPONENTS = {"BF16": (-133, 120), "F16": (-24, 10), "F32": (-149, 120)}


def _ties(random, size):
    """Halves and quarters, with ends that make a step exactly 1 at some width."""
    top = random.choice([3, 6, 7, 15, 31, 63, 255, 448])
    values = random.integers(-4 * top * random.integers(2), 4 * top, size) / 4
    values[:2] = 0, top
    return values * random.choice([-1, 1]) / 32


def _outlier(random, size):
    values = random.normal(size=size) * 10.0 ** -random.integers(1, 12)
    values[random.integers(size)] = random.choice([-8, 8])
    return values


KINDS = {
    "normal": lambda random, size: random.normal(size=size),
    "zero": lambda random, size: random.choice([0.0, -0.0], size),
    "constant": lambda random, size: np.full(size, random.normal()),
    "nearly constant": lambda random, size: random.normal() + random.normal(size=size) * 10.0 ** -random.integers(1, 7),
    "one-signed": lambda random, size: random.uniform(1, 3, size) * random.choice([-1, 1]),
    "symmetric": lambda random, size: np.resize([1.0, -1.0, 0.5], size),
    "every size": lambda random, size: random.choice([-1, 1], size) * 2.0 ** random.uniform(-150, 0, size),
    "outlier": _outlier,
    "ties": _ties,
}


@st.composite
def hard_weights(draw, group_size, dtype):
    """A matrix whose groups are of random kinds, with sizes from the subnormal to the huge."""
    rows, groups = draw(st.integers(1, 13)), draw(st.integers(1, 7))
    # MLX takes nvfp4's groups in pairs.
    rows += rows * groups * group_size % 32 // 16
    kinds = draw(st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=4))
    least, most = EXPONENTS[dtype]
    tiny = st.integers(least, least + 20)
    exponents = draw(st.lists(st.integers(-24, 2) | st.integers(least, most) | tiny, min_size=1, max_size=3))
    return _groups(draw(st.integers(0, 2**32)), rows * groups, group_size, dtype, kinds, exponents).reshape(rows, -1)


@cache
def many_hard_groups(group_size, dtype):
    """Enough of every kind and size to meet the cases that arise once in a thousand groups."""
    least, most = EXPONENTS[dtype]
    exponents = [*range(least, most + 1), *range(-24, 3), *range(least, least + 20)]
    return _groups(0, 3000, group_size, dtype, sorted(KINDS), exponents).reshape(8, -1)


def _groups(seed, count, group_size, dtype, kinds, exponents):
    random = np.random.default_rng(seed)
    chosen = zip(random.choice(kinds, count), random.choice(exponents, count), strict=True)
    values = [KINDS[kind](random, group_size) * 2.0**exponent for kind, exponent in chosen]
    return np.array(values, np.float32).astype(numpy_dtype(dtype))


def our_parts(weights, encoding, importance=None):
    importance = None if importance is None else constant(importance)
    return [part.numpy() for part in encode(constant(weights), encoding, importance)]


def to_mlx(array):
    mx = need_module("mlx.core")
    return mx.array(array.view(np.uint8)).view(getattr(mx, array.dtype.name))


def from_mlx(array):
    mx = need_module("mlx.core")
    return np.array(array.view(mx.uint8)).view(numpy_dtype(SHORT_NAMES[str(array.dtype).rpartition(".")[2]]))


def _settings(encoding):
    cpu = need_module("mlx.core").cpu
    return {"mode": encoding.mode, "bits": encoding.bits, "group_size": encoding.group_size, "stream": cpu}


def mlx_parts(weights, encoding):
    return [from_mlx(part) for part in need_module("mlx.core").quantize(to_mlx(weights), **_settings(encoding))]


def mlx_values(parts, encoding, dtype):
    mx = need_module("mlx.core")
    return from_mlx(mx.dequantize(*map(to_mlx, parts), **_settings(encoding), dtype=getattr(mx, LONG_NAMES[dtype])))


def assert_same_bits(ours, theirs):
    """Equal to the bit, except that any NaN stands for any other."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    with np.errstate(invalid="ignore"):
        both_nan = np.isnan(ours) & np.isnan(theirs)
    bits = f"u{ours.itemsize}"
    np.testing.assert_array_equal(ours.view(bits)[~both_nan], theirs.view(bits)[~both_nan])
