"""Grouping the segments that come from one weight, and choosing their tiles. A tile of a group is read once."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from msgspec import Struct

from convlib.engine.memory import too_large
from convlib.engine.segments import Segment
from convlib.errors import ConvlibError
from convlib.tensor.base import Tensor
from convlib.tensor.cast import Cast, Marked
from convlib.tensor.encoding import Encoded, Part
from convlib.tensor.stored import Stored
from convlib.tensor.tiling import Tiling, tiling


class Group(Struct, frozen=True):
    """Codes, scales and biases of one weight, in every variant."""

    segments: Sequence[Segment]
    tiling: Tiling

    def too_large(self, size: int) -> ConvlibError:
        return too_large(f"{self.segments[0].name} cannot be computed in smaller tiles", size)


def group_segments(segments: Sequence[Segment], budget: int) -> Iterator[Group]:
    """Every segment that has any bytes, in tiles that fit the budget."""
    together: dict[Hashable, list[Segment]] = {}
    for segment in segments:
        tensor = segment.tensor
        if tensor.size:
            weight = origin(tensor)
            together.setdefault((weight.formula, weight.leaves, tensor.shape[:-1]), []).append(segment)
    return (_fit(members, budget) for members in together.values())


def share_equal_tensors(segments: Sequence[Segment]) -> Sequence[Segment]:
    """Give segments of equal value one tensor, so that a tile computes it once for all the variants that hold it."""
    if len({segment.file for segment in segments}) < 2:
        return segments
    distinct: dict[Hashable, list[Tensor]] = {}
    shared = []
    for segment in segments:
        tensor = segment.tensor
        # The first leaf narrows the search. A key of them all would take more memory than the plan.
        alike = distinct.setdefault((tensor.formula, *map(_address, tensor.leaves[:1])), [])
        equal = next((other for other in alike if _same_leaves(other, tensor)), None)
        if equal is None:
            alike.append(tensor)
        shared.append(segment if equal is None else replace(segment, tensor=equal))
    return shared


def _address(leaf: Stored) -> Hashable:
    return leaf.file.address, leaf.offset


def _same_leaves(first: Tensor, second: Tensor) -> bool:
    return first.leaves == second.leaves or list(map(_address, first.leaves)) == list(map(_address, second.leaves))


def origin(tensor: Tensor) -> Tensor:
    """The values that a tensor only encodes or rounds."""
    if isinstance(tensor, Part):
        return origin(tensor.encoded)
    return origin(tensor.source) if isinstance(tensor, Encoded | Cast | Marked) else tensor


def _fit(segments: Sequence[Segment], budget: int) -> Group:
    # Half the budget leaves room for a later tile that straddles two inputs, and for a second worker.
    group = Group(segments, tiling([segment.tensor for segment in segments], budget // 2))
    if group.tiling.memory > budget:
        raise group.too_large(group.tiling.memory)
    return group
