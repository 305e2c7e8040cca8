"""Measuring one stored weight against its source, tile by tile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from threading import Event

import numpy as np
from xxhash import xxh3_64

from convlib.engine.groups import Group, group_segments
from convlib.engine.memory import MemoryPool
from convlib.engine.segments import Segment
from convlib.errors import Cancelled
from convlib.files import LocalFile
from convlib.reports.verify.decoders import Decoder, packed_decoder, plain_decoder
from convlib.tensor.base import Box, Tensor, Tile, raw_bytes
from convlib.tensor.cast import Cast
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import Part
from convlib.tensor.stored import Stored

# Consumers' decoders make many temporaries, so they get a small run of weights at a time.
RUN = 1 << 17
DECODER_BYTES = 64 * RUN


@dataclass
class Measure:
    label: str
    elements: int
    digests: dict[str, str]
    """What each part's digest would be, were it made from this source."""
    decoded: bool = False
    signal: float = 0.0
    noise: float = 0.0
    explained: float = 0.0
    """These three are sums of squares."""

    def add(self, decoder: Decoder, parts: Sequence[np.ndarray], exact: np.ndarray) -> None:
        values = exact.astype(np.float32)
        stored = decoder.decode(parts).reshape(values.shape)
        # Masks may hold infinities, which are right where they are equal.
        if not np.isfinite(values).all():
            same = (stored == values) | (np.isnan(stored) & np.isnan(values))
            special = same & ~np.isfinite(values)
            stored, values = np.where(special, 0, stored), np.where(special, 0, values)
        peaks = np.abs(values).reshape(-1)
        if decoder.group > 1:
            # Magnitudes sort as their bits do, and NumPy reduces short runs of integers five times as fast.
            peaks = np.maximum.reduceat(peaks.view(np.int32), np.arange(0, peaks.size, decoder.group)).view(np.float32)
        self.signal += _squares(values)
        self.noise += _squares(stored - values)
        self.explained += decoder.group * _squares(peaks * decoder.share + decoder.floor)


def _squares(values: np.ndarray) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))


class Meter:
    """Threads may share one. Their tiles together stay within the budget."""

    def __init__(self, budget: int) -> None:
        self._budget, self._pool = budget, MemoryPool(budget)
        self.cancelled = Event()

    def measure(self, writes: Sequence[Segment], file: LocalFile | None) -> Measure:
        """`writes` are one weight's planned parts, at their offsets in `file`. With no file, nothing is decoded."""
        exact, decoder = _exact_and_decoder([write.tensor for write in writes])
        label = decoder.label if decoder else writes[0].tensor.dtype
        result = Measure(label, exact.size, {}, decoded=bool(file and decoder))
        hashers = {write.name: xxh3_64() for write in writes}
        for group in group_segments(writes, self._budget):
            for made, stored, values in self._tiles(group, file if decoder else None, exact):
                for write, array in zip(group.segments, made, strict=True):
                    hashers[write.name].update(raw_bytes(array))
                if decoder and values is not None:
                    with np.errstate(all="ignore"):
                        for run in _runs([*stored, values], packed=decoder.group > 1):
                            result.add(decoder, run[:-1], run[-1])
        result.digests = {name: hasher.hexdigest() for name, hasher in hashers.items()}
        return result

    def _tiles(
        self, group: Group, file: LocalFile | None, exact: Tensor
    ) -> Iterator[tuple[list[np.ndarray], list[np.ndarray], np.ndarray | None]]:
        """For each tile: the parts as the source gives them, the parts in the file, and the source's values."""
        stored = (
            [Stored(w.tensor.shape, w.tensor.dtype, file, w.offset, w.name) for w in group.segments] if file else []
        )
        for needs in group.tiles():
            if self.cancelled.is_set():
                raise Cancelled
            box = needs[0][1]
            read: list[tuple[Tensor, Box]] = [(part, need[1]) for part, need in zip(stored, needs, strict=False)]
            read += [(exact, (*box[:-1], (0, exact.shape[-1])) if group.by_rows else box)] if file else []
            with self._pool.hold(min(group.weigh([*needs, *read]) + DECODER_BYTES, self._budget)) as arena:
                tile = Tile(arena)
                arrays = [tile.contiguous(np.asarray(tile.evaluate(*need))) for need in (*needs, *read)]
                yield arrays[: len(needs)], arrays[len(needs) : -1], arrays[-1] if file else None


def _exact_and_decoder(parts: Sequence[Tensor]) -> tuple[Tensor, Decoder | None]:
    first = parts[0]
    if isinstance(first, Part):
        return first.encoded.source, packed_decoder(first.encoded.encoding, first.encoded.dtype)
    if len(parts) == 1 and first.dtype in FLOATS:
        return first.source if isinstance(first, Cast) else first, plain_decoder(first.dtype)
    return first, None


def _runs(arrays: Sequence[np.ndarray], *, packed: bool) -> Iterator[list[np.ndarray]]:
    """The same few rows of each array. The last one holds the plain values."""
    matrices = [array.reshape(-1, array.shape[-1] if packed else 1) for array in arrays]
    rows, columns = matrices[-1].shape
    step = math.ceil(RUN / columns)
    for start in range(0, rows, step):
        yield [matrix[start : start + step] for matrix in matrices]
