"""The norms that DoRA divides columns by, as it does in an embedding. They take a pass over the whole weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from convlib.errors import BadValues
from convlib.steps import Computation, Output
from convlib.tensor.base import Tensor
from convlib.tensor.formula import UNTRACKED
from convlib.tensor.tiling import Tiling

# The squares are summed in tiles of this size whatever the memory, so that the sums round the same way.
NORM_TILE = 1 << 18


@dataclass(frozen=True, eq=False, repr=False)
class ColumnNorms(Computation):
    matrix: Tensor
    weight_name: str = field(metadata=UNTRACKED)

    @property
    def name(self) -> str:
        return f"column-norms:{self.weight_name}"

    @property
    def outputs(self) -> Mapping[str, Output]:
        return {"norms": Output(self.matrix.shape[1:], "F32")}

    @property
    def working_bytes(self) -> int:
        return self._tiling.memory + 8 * NORM_TILE + 32 * self.matrix.shape[1]

    @property
    def _tiling(self) -> Tiling:
        return Tiling([self.matrix], NORM_TILE)

    def compute(self) -> Mapping[str, np.ndarray]:
        sums = np.zeros(self.matrix.shape[1])
        try:
            for (box,), (values,) in self._tiling.evaluate():
                sums[slice(*box[1])] += np.square(values, dtype=np.float64).sum(axis=0)
        except BadValues as error:
            raise error.about(self.weight_name) from None
        with np.errstate(over="ignore"):
            return {"norms": np.sqrt(sums).astype(np.float32)}
