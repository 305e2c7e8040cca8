"""Digests of source tensors, taken from the bytes that converting reads anyway."""

from threading import Lock

import numpy as np
from xxhash import xxh3_64

from convlib.files import SourceFile
from convlib.tensor.base import Box, raw_bytes
from convlib.tensor.stored import Stored


def range_digest(file: SourceFile, offset: int, size: int) -> str:
    return file.hash_range(xxh3_64(), offset, offset + size).hexdigest() if size else xxh3_64().hexdigest()


class LeafDigest:
    def __init__(self, leaf: Stored) -> None:
        self._leaf = leaf
        self._hasher = xxh3_64()
        self._hashed = 0
        self._lock = Lock()

    def offer(self, box: Box, values: np.ndarray) -> None:
        """Take in a tile if it holds the bytes that come next."""
        first, last = self._leaf.span(box)
        with self._lock:
            if first <= self._hashed < last and last - first == values.nbytes:
                self._hasher.update(raw_bytes(values)[self._hashed - first :])
                self._hashed = last

    def finish(self) -> str | None:
        """Read what no tile offered in order, unless that is a download."""
        leaf = self._leaf
        with self._lock:
            if self._hashed < leaf.nbytes:
                if not leaf.file.at_hand:
                    return None
                leaf.file.hash_range(self._hasher, leaf.offset + self._hashed, leaf.offset + leaf.nbytes)
                self._hashed = leaf.nbytes
            return self._hasher.hexdigest()
