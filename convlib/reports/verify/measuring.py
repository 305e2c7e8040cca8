"""Measuring one stored weight against its source, tile by tile."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Event

import numpy as np
from xxhash import xxh3_64

from convlib.engine.memory import MemoryPool
from convlib.errors import Cancelled
from convlib.reports.verify.decoders import Decoder, packed_decoder, plain_decoder
from convlib.tensor.base import Tensor, raw_bytes
from convlib.tensor.cast import before_rounding
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import Part
from convlib.tensor.tiling import tiling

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

    def measure(self, parts: Mapping[str, Tensor], stored: Sequence[Tensor]) -> Measure:
        """One weight's planned parts, against the same as the output stores them. With none, nothing is decoded."""
        planned = list(parts.values())
        exact, decoder = _exact_and_decoder(planned)
        label = decoder.label if decoder else planned[0].dtype
        result = Measure(label, exact.size, {}, decoded=bool(stored and decoder))
        read = [*stored, exact] if result.decoded else []
        # Parts that no encoding made may have any shapes.
        together = [list(parts)] if isinstance(planned[0], Part) else [[name] for name in parts]
        for names in together:
            hashers = {name: xxh3_64() for name in names}
            for arrays in self._tiles([*(parts[name] for name in names), *read]):
                for hasher, array in zip(hashers.values(), arrays, strict=False):
                    hasher.update(raw_bytes(array))
                if decoder and read:
                    with np.errstate(all="ignore"):
                        for run in _runs(arrays[len(names) :], packed=decoder.group > 1):
                            result.add(decoder, run[:-1], run[-1])
            result.digests |= {name: hasher.hexdigest() for name, hasher in hashers.items()}
        return result

    def _tiles(self, tensors: Sequence[Tensor]) -> Iterator[list[np.ndarray]]:
        # Half the budget leaves room for a later tile that straddles two inputs, and for a second thread.
        tiles = tiling(tensors, self._budget // 2 - DECODER_BYTES)
        with self._pool.hold(min(tiles.memory + DECODER_BYTES, self._budget)) as arena:
            for _, arrays in tiles.evaluate(arena, contiguous=True):
                if self.cancelled.is_set():
                    raise Cancelled
                yield arrays


def _exact_and_decoder(parts: Sequence[Tensor]) -> tuple[Tensor, Decoder | None]:
    first = parts[0]
    if isinstance(first, Part):
        return before_rounding(first.encoded.source), packed_decoder(first.encoded.encoding, first.encoded.dtype)
    if len(parts) == 1 and first.dtype in FLOATS:
        return before_rounding(first), plain_decoder(first.dtype)
    return first, None


def _runs(arrays: Sequence[np.ndarray], *, packed: bool) -> Iterator[list[np.ndarray]]:
    """The same few rows of each array. The last one holds the plain values."""
    matrices = [array.reshape(-1, array.shape[-1] if packed else 1) for array in arrays]
    rows, columns = matrices[-1].shape
    step = math.ceil(RUN / columns)
    for start in range(0, rows, step):
        yield [matrix[start : start + step] for matrix in matrices]
