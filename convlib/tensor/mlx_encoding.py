"""MLX's quantized encodings: affine, mxfp4, mxfp8 and nvfp4."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from convlib.errors import BadValues, ConvlibError, unknown
from convlib.kernels.native import native
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS, LONG_NAMES
from convlib.tensor.encoding import Encoding

# Each mode's bit widths and group sizes, the default first.
MODES = {
    "affine": ((4, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "mxfp8": ((8,), (32,)),
    "nvfp4": ((4,), (16,)),
}
FITS = ("range", "search")
TRIALS = 12
# By the kernels' status.
_FAULTS = {
    1: "holds NaN or infinity, which cannot be quantized. Check the source, or keep this weight unquantized",
    2: "holds values too far apart for a scale of its type. Check the source, or keep this weight unquantized",
}


@dataclass(frozen=True)
class MlxEncoding(Encoding):
    mode: str
    bits: int
    group_size: int
    fit: str = "range"
    """"range" gives MLX's own bytes. "search" finds the scales and biases with the least error."""

    def __post_init__(self) -> None:
        widths, sizes = _choices(self.mode)
        for key, value, allowed in (("bits", self.bits, widths), ("group_size", self.group_size, sizes)):
            if type(value) is not int or value not in allowed:
                choices = ", ".join(map(str, sorted(allowed)))
                raise ConvlibError(f"MLX's {self.mode} mode has no {key} = {value!r}. Choose from: {choices}.")
        if self.fit not in FITS:
            raise unknown("fit", str(self.fit), FITS)
        if self.fit == "search" and self.mode != "affine":
            raise ConvlibError(f"fit = search and imatrix work with the affine mode, not {self.mode}. Leave them out.")

    @property
    def part_names(self) -> tuple[str, ...]:
        return ("weight", "scales", "biases") if self.mode == "affine" else ("weight", "scales")

    def parts(self, columns: int, dtype: str) -> Sequence[tuple[int, str]]:
        if dtype not in FLOATS:
            raise ConvlibError(f"MLX cannot quantize {LONG_NAMES[dtype]} weights. Set dtype to bfloat16 or float16.")
        if columns % self.group_size:
            raise ConvlibError(f"Rows of {columns} do not divide into groups of {self.group_size}. Change group_size.")
        codes, groups = (columns * self.bits // 32, "U32"), columns // self.group_size
        return [codes, (groups, dtype), (groups, dtype)] if self.mode == "affine" else [codes, (groups, "U8")]

    def encode(self, values: np.ndarray, importance: np.ndarray | None, parts: Sequence[np.ndarray]) -> None:
        if self.fit == "search":
            search = native("convlib.kernels.mlx.search:encode")
            status = search(*self._arguments(values, parts), importance, _trials(self.bits))
        else:
            status = native(f"{self._kernels}:encode")(*self._arguments(values, parts))
        if status:
            raise BadValues(_FAULTS[status])

    def decode(self, parts: Sequence[np.ndarray], values: np.ndarray) -> None:
        native(f"{self._kernels}:decode")(*self._arguments(values, parts))

    def adopt(self, stored: Encoding, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        # No fit betters the codes that the weights were decoded from.
        return parts if stored == replace(self, fit="range") else None

    @property
    def _kernels(self) -> str:
        return "convlib.kernels.mlx.affine" if self.mode == "affine" else "convlib.kernels.mlx.minifloat"

    def _arguments(self, values: np.ndarray, parts: Sequence[np.ndarray]) -> list[np.ndarray | int]:
        # Kernels check no index, so parts of the wrong size must not reach them.
        codes, *others = parts
        if codes.nbytes * 8 != values.size * self.bits or any(o.size * self.group_size != values.size for o in others):
            raise BadValues(
                f"has parts that do not fit {self.bits} bits in groups of {self.group_size}. Check its config"
            )
        return [*(array.reshape(-1) for array in (values, *parts)), self.group_size, self.bits]


def mlx_encoding(
    mode: str | None = None, bits: int | None = None, group_size: int | None = None, fit: str = "range"
) -> MlxEncoding:
    """The encoding, with MLX's defaults for what is left out."""
    mode = "affine" if mode is None else mode
    widths, sizes = _choices(mode)
    return MlxEncoding(mode, widths[0] if bits is None else bits, sizes[0] if group_size is None else group_size, fit)


@cache
def _trials(bits: int) -> np.ndarray:
    """The ranges that the search starts from: how many steps each end lies inside the group's extremes."""
    # The R2 sequence covers a square evenly. Its strides are the inverse powers of the plastic number.
    points = (0.5 + np.arange(TRIALS)[:, None] * [0.7548776662466927, 0.5698402909980532]) % 1
    # With many steps a wider range costs little, and its steps may happen to lie nearer the weights.
    least, most = -(1 << bits) / 64, 1
    return (least + points * (most - least)).astype(np.float32)


def _choices(mode: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if not isinstance(mode, str) or mode not in MODES:
        raise unknown("mode", str(mode), MODES)
    return MODES[mode]
