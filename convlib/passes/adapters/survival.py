"""How much of an adapter's change is left after rounding and quantizing, measured on a sample of the weights.

A sampled box is computed with the adapter and without it. The difference is projected on the exact change, so rounding
errors that have nothing to do with the adapter cancel out.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from random import Random
from typing import Any

import numpy as np

from convlib.artifact import Plan
from convlib.errors import BadValues, ConvlibError
from convlib.model import Model
from convlib.passes.adapters.changes import Replacing
from convlib.steps import Computation, Output, Step
from convlib.tensor.base import Box, Tensor, extent, whole
from convlib.tensor.cast import Rounded, before_rounding, round_to
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import Encoded, Part, decode, parts_of
from convlib.tensor.formula import UNTRACKED, tracked_fields
from convlib.tensor.layout import concatenate, slice_axis
from convlib.tensor.merge import Decomposed, Merged
from convlib.tensor.stored import Stored, file_bytes
from convlib.tensor.tiling import Tiling

ENOUGH = 0.5
"""The least share that is published without being asked for."""
BOX_WEIGHTS = 1 << 14
ROUND_BOXES = 64
ROUNDS = 8
STANDARD_ERRORS = 3
# A smaller change, relative to the weights, is within the rounding of F32 itself. An untrained DoRA makes one.
NEGLIGIBLE = 2.0**-22


@dataclass(frozen=True)
class Survival:
    adapter: str
    share: float | None
    """1 when all of the change is there, and 0 when none is. None when the adapter changes nothing.

    It can exceed 1, where weights lay exactly between two codes and the faintest change decides them.
    """
    margin: float
    """How far off the share may be for having been sampled."""
    weights: int
    """How many were sampled."""

    @property
    def lost(self) -> bool:
        return self.share is not None and self.share + self.margin < ENOUGH

    @property
    def surely_kept(self) -> bool:
        return self.share is not None and self.share - self.margin >= ENOUGH

    @property
    def finding(self) -> str:
        sample = f"{self.weights:,} sampled weights"
        if self.share is None:
            return f"the adapter {self.adapter} changes none of {sample}. Check that it was trained."
        if self.margin >= 0.1:
            sample += f", give or take {min(self.margin, 1):.0%}"
        share = min(max(self.share, 0), 1)
        return f"{share:.0%} of the change that {self.adapter} makes survives rounding ({sample})."

    def __str__(self) -> str:
        if self.share is None:
            return f"Warning: {self.finding}"
        return f"Warning: only {self.finding}" if self.lost else self.finding


@dataclass(frozen=True, eq=False, repr=False)
class MeasureSurvival(Computation):
    adapted: tuple[Tensor, ...]
    """The planned weights that the adapter changes."""
    adapter_files: tuple[Stored, ...]
    replaced: tuple[Tensor, ...]
    """The model's weights that the adapter has its own values for. The measurement reads them too."""
    adapter: str = field(metadata=UNTRACKED)
    accept_loss: bool = field(default=False, metadata=UNTRACKED)

    samples = True

    @property
    def name(self) -> str:
        return f"survival:{self.adapter}"

    @property
    def outputs(self) -> Mapping[str, Output]:
        return {"found": Output((3,), "F64")}

    @cached_property
    def working_bytes(self) -> int:
        # Tensors of one formula take the same memory, and a model has few formulas.
        unlike = {tensor.formula: tensor for tensor in self.adapted}.values()
        tiles = (Tiling([tensor], max(BOX_WEIGHTS, _columns(tensor))) for tensor in unlike)
        return max(4 * tile.memory + 128 * tile.elements for tile in tiles)

    def compute(self) -> Mapping[str, np.ndarray]:
        try:
            found = self.measure()
        except BadValues:
            # The build meets the same values, and can name their tensor.
            return {"found": np.zeros(3)}
        share = math.nan if found.share is None else found.share
        return {"found": np.array([share, found.margin, found.weights], np.float64)}

    def notes(self) -> Sequence[str]:
        share, margin, weights = self.result("found").tolist()
        if not weights:
            return []
        found = Survival(self.adapter, None if math.isnan(share) else share, margin, int(weights))
        if found.lost and not self.accept_loss:
            raise ConvlibError(
                f"Only {found.finding} {self._remedy()} To have this model all the same, set accept_adapter_loss."
            )
        return [str(found)]

    def _remedy(self) -> str:
        plain = [tensor.source if isinstance(tensor, Encoded) else tensor for tensor in self.adapted]
        if any(isinstance(tensor, Rounded) for tensor in plain):
            return "This target rounds merged weights to 16 bits, so choose another, or keep the adapter apart."
        if any(isinstance(tensor, Encoded) for tensor in self.adapted):
            return "Merge into the unquantized model, or keep more bits."
        if any(tensor.dtype == "BF16" for tensor in self.adapted):
            return "Set dtype to float32 or float16, or quantize, which starts from the unrounded weights."
        return "Set dtype to float32, or quantize, which starts from the unrounded weights."

    def measure(self, *, thorough: bool = False) -> Survival:
        """Unless thorough, it stops once enough surely survives. A loss is always judged on the whole sample."""
        random = Random(0)
        draws: Counter[tuple[Tensor, Box]] = Counter()
        means: dict[tuple[Tensor, Box], np.ndarray] = {}
        for _ in range(ROUNDS):
            for tensor, boxes in _sample(self.adapted, random).items():
                draws.update((tensor, box) for box in boxes)
                if new := [box for box in dict.fromkeys(boxes) if (tensor, box) not in means]:
                    means |= {(tensor, box): mean for box, mean in _means(tensor, self.adapter_files, new)}
            # A box is drawn in proportion to its size, so it is its mean that counts, once for each draw.
            share, margin = _estimate(np.array([count * means[drawn] for drawn, count in draws.items()]))
            found = Survival(self.adapter, share, margin, sum(math.prod(extent(box)) for _, box in draws))
            if found.surely_kept and not thorough:
                break
        return found


def survival_steps(model: Model, plan: Plan, accept_loss: bool) -> list[Step]:
    """One for each adapter that is merged into the plan's tensors. Its `notes` refuse a loss that is not accepted."""
    tensors = (slot.tensor for artifact in plan.artifacts for slot in artifact.slots)
    return [replace(step, accept_loss=accept_loss) for step in _steps(model, tensors)]


def survival(model: Model, tensors: Iterable[Tensor]) -> list[Survival]:
    """One for each adapter that is merged into the planned `tensors`, measured now and on the whole sample."""
    return [step.measure(thorough=True) for step in _steps(model, tensors)]


def _steps(model: Model, tensors: Iterable[Tensor]) -> Iterator[MeasureSurvival]:
    if not model.adapters:
        return
    weights = dict.fromkeys(tensor.encoded if isinstance(tensor, Part) else tensor for tensor in tensors)
    for adapter in model.adapters:
        files = tuple(map(file_bytes, adapter.weight_files))
        changes = {weight: found for weight in weights if weight.size and (found := _changes_in(weight, files))}
        replaced = [change.previous for found in changes.values() for change in found if isinstance(change, Replacing)]
        if changes:
            yield MeasureSurvival(tuple(changes), files, tuple(replaced), adapter.origin.name)


def _is_change(tensor: Tensor, files: Sequence[Stored]) -> bool:
    """Whether this is where the adapter with these files enters a weight."""
    if isinstance(tensor, Merged):
        own = tensor.left
    elif isinstance(tensor, Replacing) and _was_plain(tensor.previous):
        own = tensor.source
    else:
        return False
    return any(leaf.file is stored.file for leaf in own.leaves for stored in files)


def _was_plain(weight: Tensor) -> bool:
    """A saved module differs from a quantized weight by the quantization's error, which is not the adapter's doing."""
    return weight.dtype in FLOATS and all(map(_was_plain, weight.inputs))


def _changes_in(tensor: Tensor, files: Sequence[Stored]) -> list[Tensor]:
    own = [tensor] if _is_change(tensor, files) else []
    return own + [change for source in tensor.inputs for change in _changes_in(source, files)]


def _without(value: Any, files: Sequence[Stored]) -> Any:
    """A tensor, or any field of one, with the adapter's changes undone. What they do not touch is shared."""
    if type(value) in (tuple, list):
        return type(value)(_without(member, files) for member in value)
    if not isinstance(value, Tensor) or not _changes_in(value, files):
        return value
    kind: type = type(value)
    undone = replace(value, **{name: _without(getattr(value, name), files) for name in tracked_fields(kind)})
    if not _is_change(value, files):
        return undone
    if isinstance(undone, Decomposed):
        return undone.weight
    if isinstance(undone, Merged):
        return replace(undone, scale=0.0)
    assert isinstance(undone, Replacing)
    previous = round_to(undone.previous, undone.dtype)
    if previous.shape == undone.shape:
        return previous
    # Rows that training added had no value before, and count as unchanged.
    kept = min(previous.shape[0], undone.shape[0])
    return concatenate([slice_axis(previous, 0, 0, kept), slice_axis(undone.source, 0, kept)])


def _columns(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.shape else 1


def _sample(tensors: Sequence[Tensor], random: Random) -> dict[Tensor, list[Box]]:
    """With the tensors laid end to end and cut into equal stretches, the box around one weight of each stretch."""
    starts = list(accumulate((tensor.size for tensor in tensors), initial=0))
    # A small model is cut finer, since a few boxes cannot tell how much they vary.
    size = min(BOX_WEIGHTS, starts[-1] // (ROUNDS * ROUND_BOXES))
    chosen: dict[Tensor, list[Box]] = {}
    for stretch in range(ROUND_BOXES):
        position = (stretch * starts[-1] + random.randrange(starts[-1])) // ROUND_BOXES
        number = bisect_right(starts, position) - 1
        chosen.setdefault(tensors[number], []).append(_box_around(tensors[number], position - starts[number], size))
    return chosen


def _box_around(tensor: Tensor, position: int, size: int) -> Box:
    """A few whole rows, since a row is encoded as one."""
    if len(tensor.shape) < 2:
        return whole(tensor.shape)
    *outer, row, _ = map(int, np.unravel_index(position, tensor.shape))
    rows, columns = tensor.shape[-2:]
    count = max(1, size // columns)
    first = row - row % count
    return (*((index, index + 1) for index in outer), (first, min(first + count, rows)), (0, columns))


def _means(tensor: Tensor, files: Sequence[Stored], boxes: Sequence[Box]) -> Iterator[tuple[Box, np.ndarray]]:
    """For each box: the change kept along the change meant, that change squared, and the weights squared."""
    exact = before_rounding(tensor.source if isinstance(tensor, Encoded) else tensor)
    versions = [_as_loaded(tensor), _as_loaded(_without(tensor, files)), exact, _without(exact, files)]
    tiles = ([box] * len(versions) for box in boxes)
    for (box, *_), arrays in Tiling(versions, BOX_WEIGHTS).evaluate(tiles=tiles):
        after, before, exact_after, exact_before = (array.astype(np.float64).reshape(-1) for array in arrays)
        change = exact_after - exact_before
        pairs = [(after - before, change), (change, change), (exact_after, exact_after)]
        yield box, np.array([np.einsum("i,i->", *pair) for pair in pairs]) / change.size


def _as_loaded(weight: Tensor) -> Tensor:
    if not isinstance(weight, Encoded):
        return weight
    return decode(parts_of(weight), weight.encoding, weight.shape[-1], "F32")


def _estimate(means: np.ndarray) -> tuple[float | None, float]:
    """The share and its margin, by the usual standard error of a ratio of two sums."""
    kept, meant, weights = means.T
    if not np.isfinite(means).all():
        raise BadValues("holds NaN or infinity")
    if meant.sum() <= NEGLIGIBLE**2 * weights.sum():
        return None, 0.0
    share = kept.sum() / meant.sum()
    error = math.sqrt(np.square(kept - share * meant).sum()) / meant.sum()
    return float(share), float(STANDARD_ERRORS * error)
