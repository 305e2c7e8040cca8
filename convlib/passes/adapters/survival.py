"""How much of an adapter's change is left after rounding and quantizing, measured on a sample of the weights.

A sampled tensor is computed with the adapter and without it. The difference is projected on the exact change, so
rounding errors that have nothing to do with the adapter cancel out.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convlib.artifact import Plan
from convlib.cache import remembered
from convlib.errors import BadValues
from convlib.model import Model
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import ITEM_SIZES
from convlib.tensor.elementwise import arithmetic
from convlib.tensor.encoding import Encoded, Part, decode, encode
from convlib.tensor.layout import broadcast
from convlib.tensor.merge import Decomposed, Merged
from convlib.tensor.stored import Constant
from convlib.tensor.tiling import boxes

SAMPLED_TENSORS = 12
SAMPLED_BOX = 1 << 15


@dataclass(frozen=True)
class Survival:
    adapter: str
    share: float | None
    """1 when all of the change is there, and 0 when none is. None when the adapter changes nothing."""
    weights: int
    """How many were sampled."""

    @property
    def lost(self) -> bool:
        return self.share is None or self.share < 0.5

    def __str__(self) -> str:
        sample = f"{self.weights:,} sampled weights"
        if self.share is None:
            return f"Warning: the adapter {self.adapter} changes none of {sample}. Check that it was trained."
        found = (
            f"{min(max(self.share, 0), 1):.0%} of the change that {self.adapter} makes survives rounding ({sample})."
        )
        remedy = "Merge into the unquantized model, or keep more bits."
        return f"Warning: only {found} {remedy}" if self.lost else found


def survival(model: Model, tensors: Iterable[Tensor], samples: int | None = SAMPLED_TENSORS) -> list[Survival]:
    """One for each adapter that is merged into the planned `tensors`. With no `samples`, every tensor is sampled."""
    return [_measure(adapter, chosen) for adapter, chosen in _sample(model, tensors, samples)]


def survival_notes(model: Model, plan: Plan) -> list[str]:
    """What to tell the user. No weight is read again until one of the sampled ones changes."""
    sampled = _sample(model, (slot.tensor for file in plan.artifacts for slot in file.slots), SAMPLED_TENSORS)
    tensors = [tensor for _, chosen in sampled for tensor in chosen]
    places = [(leaf.file.identity, leaf.offset) for tensor in tensors for leaf in tensor.leaves]

    def notes() -> bytes:
        return json.dumps([str(_measure(*sample)) for sample in sampled]).encode()

    key = [adapter.origin.name for adapter, _ in sampled], tensors, places
    try:
        return json.loads(remembered("survival", key, notes) if all(known for known, _ in places) else notes())
    except BadValues:
        # The build meets the same values, and can name their tensor.
        return []


def _sample(model: Model, tensors: Iterable[Tensor], samples: int | None) -> list[tuple[Model, Sequence[Tensor]]]:
    weights = list(dict.fromkeys(tensor.encoded if isinstance(tensor, Part) else tensor for tensor in tensors))
    sampled = []
    for adapter in model.adapters:
        adapted = [weight for weight in weights if _is_adapted(weight, adapter)]
        count = min(samples or len(adapted), len(adapted))
        sampled.append((adapter, [adapted[number * len(adapted) // count] for number in range(count)]))
    return [(adapter, chosen) for adapter, chosen in sampled if chosen]


def _merges(tensor: Tensor, adapter: Model) -> bool:
    return isinstance(tensor, Merged) and any(leaf.file in adapter.weight_files for leaf in tensor.left.leaves)


def _is_adapted(tensor: Tensor, adapter: Model) -> bool:
    return _merges(tensor, adapter) or any(_is_adapted(source, adapter) for source in tensor.inputs)


def _as_loaded(weight: Tensor) -> Tensor:
    if not isinstance(weight, Encoded):
        return weight
    parts = encode(weight.source, weight.encoding, weight.importance)
    return decode(parts, weight.encoding, weight.shape[-1], weight.dtype)


def _measure(adapter: Model, tensors: Sequence[Tensor]) -> Survival:
    kept = intended = 0.0
    count = 0
    for tensor in tensors:
        plain = tensor.source if isinstance(tensor, Encoded) else tensor
        without = _rewritten(tensor, adapter, lambda merged: merged.weight, alone=False)
        # Whatever else the tensor is made of is in both of the last two, and so drops out of their difference.
        exact, rest = (_rewritten(plain, adapter, swap, alone=True) for swap in (_change, _zeros))
        versions = [_as_loaded(tensor), _as_loaded(without), exact, rest]
        all_boxes = list(boxes(tensor.shape, max(SAMPLED_BOX, tensor.shape[-1])))
        for box in dict.fromkeys(all_boxes[at] for at in (0, len(all_boxes) // 2, -1)):
            after, before, change, other = (version.numpy(box).astype(np.float64) for version in versions)
            kept += float(((after - before) * (change - other)).sum())
            intended += float(np.square(change - other).sum())
            count += after.size
    return Survival(adapter.origin.name, kept / intended if intended else None, count)


def _zeros(like: Tensor) -> Tensor:
    return broadcast(Constant((), like.dtype, bytes(ITEM_SIZES[like.dtype])), like.shape)


def _change(merged: Merged) -> Tensor:
    if isinstance(merged, Decomposed):
        return arithmetic("subtract", merged, merged.weight)
    return replace(merged, weight=_zeros(merged))


def _rewritten(tensor: Tensor, adapter: Model, swap: Callable[[Merged], Tensor], *, alone: bool) -> Tensor:
    """The tensor with each of the adapter's merges swapped. `alone` leaves out the adapters that come after it."""

    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if not isinstance(value, Tensor) or not _is_adapted(value, adapter):
            return value
        if isinstance(value, Merged) and _merges(value, adapter):
            return swap(value)
        if isinstance(value, Merged) and alone:
            return visit(value.weight)
        return replace(value, **{name: visit(getattr(value, name)) for name in value.__match_args__})

    return visit(tensor)
