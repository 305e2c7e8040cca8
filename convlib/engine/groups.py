"""Grouping the segments that come from one weight, and choosing their tiles. A tile of a group is read once."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from convlib.engine.memory import too_large
from convlib.engine.segments import Segment
from convlib.errors import ConvlibError
from convlib.tensor.base import Box, Needs, Tensor, extent, visit
from convlib.tensor.cast import Cast
from convlib.tensor.dtypes import ITEM_SIZES
from convlib.tensor.encoding import Encoded, Part
from convlib.tensor.tiling import boxes

# Arrays in an arena start on cache lines.
PADDING = 128


@dataclass(frozen=True)
class Group:
    """Codes, scales and biases of one weight, in every variant."""

    segments: Sequence[Segment]
    by_rows: bool
    """The segments agree in all but their last axis, and a tile is whole rows of each. Else they agree in shape."""
    elements: int
    """How many weights a tile stands for."""

    def tiles(self) -> Iterator[Needs]:
        """A box of each segment, in the order of their bytes."""
        tensors = [segment.tensor for segment in self.segments]
        shape = tensors[0].shape[:-1] if self.by_rows else tensors[0].shape
        limit = self.elements * math.prod(shape) // max(tensor.work for tensor in tensors)
        for box in boxes(shape, limit):
            yield [(tensor, (*box, (0, tensor.shape[-1])) if self.by_rows else box) for tensor in tensors]

    def weigh(self, needs: Needs) -> int:
        """The memory that one tile takes, with a contiguous copy of each result."""
        copies = sum(_bytes(tensor, box) + PADDING for tensor, box in needs)
        return copies + sum(tensor.working_bytes(box) + PADDING for tensor, box in visit(needs))

    @property
    def weight(self) -> int:
        return self.weigh(next(self.tiles()))

    def too_large(self, weight: int) -> ConvlibError:
        return too_large(f"{self.segments[0].name} cannot be computed in smaller tiles", weight)


def group_segments(segments: Sequence[Segment], budget: int) -> list[Group]:
    """Every segment that has any bytes, in tiles that fit the budget."""
    together: dict[tuple[bool, Hashable], list[Segment]] = {}
    for segment in segments:
        if tensor_size := segment.tensor.size:
            tensor, weight = segment.tensor, origin(segment.tensor)
            packed = tensor.work != tensor_size
            by_rows = len(tensor.shape) > 1 and (packed or tensor.shape[-1] <= tensor.tile_elements)
            key = (weight.formula, weight.leaves, tensor.shape[:-1] if by_rows else tensor.shape)
            together.setdefault((by_rows, key), []).append(segment)
    return [_fit(members, by_rows, budget) for (by_rows, _), members in together.items()]


def share_equal_tensors(segments: Sequence[Segment]) -> Sequence[Segment]:
    """Give segments of equal value one tensor, so that a tile computes it once for all the variants that hold it."""
    if len({segment.file for segment in segments}) < 2:
        return segments
    first: dict[Hashable, Tensor] = {}
    shared = []
    for segment in segments:
        value = segment.tensor.formula, *((leaf.file.address, leaf.offset) for leaf in segment.tensor.leaves)
        shared.append(replace(segment, tensor=first.setdefault(value, segment.tensor)))
    return shared


def origin(tensor: Tensor) -> Tensor:
    """The values that a tensor only encodes or rounds."""
    if isinstance(tensor, Part):
        return origin(tensor.encoded)
    return origin(tensor.source) if isinstance(tensor, Encoded | Cast) else tensor


def _fit(segments: Sequence[Segment], by_rows: bool, budget: int) -> Group:
    group = Group(segments, by_rows, max(segment.tensor.tile_elements for segment in segments))
    # Half the budget leaves room for a later tile that straddles two inputs, and for a second worker.
    while (weight := group.weight) > budget // 2:
        smaller = Group(segments, by_rows, min(group.elements, max(segment.tensor.work for segment in segments)) // 2)
        if smaller.weight > 0.9 * weight:
            break
        group = smaller
    if weight > budget:
        raise group.too_large(weight)
    return group


def _bytes(tensor: Tensor, box: Box) -> int:
    return math.prod(extent(box)) * ITEM_SIZES[tensor.dtype]
