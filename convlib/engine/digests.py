"""Digests of source tensors, taken from the bytes that converting reads anyway."""

from threading import Lock

import numpy as np
from xxhash import xxh3_64

from convlib.files import SourceFile
from convlib.tensor.base import Box, raw_bytes
from convlib.tensor.stored import Stored


def range_digest(file: SourceFile, offset: int, size: int) -> str:
    return file.hash_range(xxh3_64(), offset, offset + size).hexdigest() if size else xxh3_64().hexdigest()


class InputDigests:
    """For the leaves of some segments. Only those being read have a hasher, since a piece may have 100,000."""

    def __init__(self) -> None:
        self._finished: dict[Stored, str] = {}
        self._under_way: dict[Stored, _Progress] = {}

    def offer(self, leaf: Stored, box: Box, values: np.ndarray) -> None:
        """Take in a tile if it holds the bytes that come next."""
        first, last = leaf.span(box)
        if last - first != values.nbytes or leaf in self._finished:
            return
        progress = self._under_way.get(leaf) or self._under_way.setdefault(leaf, _Progress())
        with progress.lock:
            if first <= progress.hashed < last:
                progress.hasher.update(raw_bytes(values)[progress.hashed - first :])
                progress.hashed = last
                if last == leaf.nbytes:
                    self._finished[leaf] = progress.hasher.hexdigest()
                    self._under_way.pop(leaf, None)

    def finish(self, leaf: Stored) -> str | None:
        """Once no tile is left, read what none offered in order, unless that is a download."""
        if leaf not in self._finished:
            progress = self._under_way.pop(leaf, None) or _Progress()
            if progress.hashed < leaf.nbytes:
                if not leaf.file.at_hand:
                    return None
                leaf.file.hash_range(progress.hasher, leaf.offset + progress.hashed, leaf.offset + leaf.nbytes)
            self._finished[leaf] = progress.hasher.hexdigest()
        return self._finished[leaf]


class _Progress:
    def __init__(self) -> None:
        self.hasher = xxh3_64()
        self.hashed = 0
        self.lock = Lock()
