"""What verify found. `--json` prints it as it stands, and the terminal and the page show it."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from humanfriendly import format_size
from msgspec import Struct

TOTAL_TITLES = ("Type", "Tensors", "Size", "Bits per weight", "Error")
FaultKind = Literal["missing", "damaged", "swapped", "stray", "index", "source", "error"]


class Fault(Struct, frozen=True):
    kind: FaultKind
    message: str
    file: str | None = None
    tensors: tuple[str, ...] = ()


class Weight(Struct, frozen=True):
    """A tensor, together with its scales and biases."""

    name: str
    file: str
    bytes: int
    status: Literal["ok", "damaged", "differs", "inaccurate"] = "ok"
    type: str | None = None
    elements: int | None = None
    norm: float | None = None
    """Of the source's values."""
    error: float | None = None
    """The norm of the difference from the source, over the source's norm. None if it was not measured."""
    limit: float | None = None
    """The largest error that the encoding explains."""


class Adapter(Struct, frozen=True):
    name: str
    survived: float | None
    """The share of the adapter's change that the output holds. None if it changes nothing."""
    lost: bool
    message: str


class Total(Struct, frozen=True):
    type: str
    tensors: int
    bytes: int
    bits_per_weight: float | None
    error: float | None

    def cells(self) -> tuple[str, ...]:
        bits = f"{self.bits_per_weight:.2f}" if self.bits_per_weight else ""
        return self.type, f"{self.tensors:,}", size_text(self.bytes), bits, percent(self.error)


class Report(Struct, frozen=True):
    ok: bool
    output: str
    target: str
    source: str
    compared: bool
    """Whether the source was at hand."""
    faults: Sequence[Fault]
    notes: Sequence[str]
    adapters: Sequence[Adapter]
    totals: Sequence[Total]
    """One for each type, the largest first, then one for all."""
    files: dict[str, int]
    weights: Sequence[Weight]

    @property
    def verdict(self) -> str:
        if self.faults:
            return f"{len(self.faults)} fault{'s' * (len(self.faults) > 1)} found."
        return "Every file is intact and agrees with the source." if self.compared else "Every file is intact."

    def worst(self, count: int) -> list[Weight]:
        return sorted((weight for weight in self.weights if weight.error), key=lambda w: -(w.error or 0))[:count]


def totals(weights: Sequence[Weight]) -> list[Total]:
    by_type: dict[str, list[Weight]] = {}
    for weight in weights:
        if weight.type:
            by_type.setdefault(weight.type, []).append(weight)
    each = sorted((_total(name, members) for name, members in by_type.items()), key=lambda total: -total.bytes)
    return [*each, _total("all", weights)]


def _total(name: str, weights: Sequence[Weight]) -> Total:
    elements = sum(weight.elements or 0 for weight in weights)
    bits = 8 * sum(weight.bytes for weight in weights if weight.elements) / elements if elements else None
    measured = [(weight.norm, weight.error) for weight in weights if weight.norm and weight.error is not None]
    error = _length(norm * error for norm, error in measured) / _length(n for n, _ in measured) if measured else None
    return Total(name, len(weights), sum(weight.bytes for weight in weights), bits, error)


def _length(values: Iterable[float]) -> float:
    return math.hypot(*values)


def size_text(size: int) -> str:
    return format_size(size, binary=True)


def percent(share: float | None) -> str:
    return "" if share is None else "exact" if share == 0 else f"{share * 100:#.3g}".rstrip(".") + "%"
