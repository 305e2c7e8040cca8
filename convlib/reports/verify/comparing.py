"""Comparing an output with what its source gives.

Two checks cover each other. Equal digests show that the source is the same, however small a change to it. The error
after the consumer's decoding shows that the bytes mean what they should.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from convlib.artifact import Plan
from convlib.engine.local import usable_cores
from convlib.engine.provenance import FileRecord
from convlib.engine.receipts import SegmentRecord
from convlib.engine.segments import lay_out
from convlib.errors import BadValues, some
from convlib.files import LocalFile
from convlib.reports.verify.integrity import WEIGHT_FILES
from convlib.reports.verify.measuring import DECODER_BYTES, Measure, Meter
from convlib.reports.verify.report import Fault, Weight, percent
from convlib.tensor.stored import Stored


@dataclass(frozen=True)
class WrittenPart:
    """The segments of one weight, or a header, or a whole side file."""

    file: str
    name: str
    segments: tuple[SegmentRecord, ...]

    @property
    def is_weight(self) -> bool:
        # A file that was copied whole is one segment of its own name.
        return self.name not in ("", self.file) and self.file.endswith(WEIGHT_FILES)

    def weight(self, damaged: set[tuple[str, str]]) -> Weight:
        broken = any((self.file, made.name) in damaged for made in self.segments)
        return Weight(self.name, self.file, sum(made.size for made in self.segments), "damaged" if broken else "ok")


def entries(records: Mapping[str, FileRecord]) -> Iterator[WrittenPart]:
    for path, record in records.items():
        segments = record.with_offsets()
        named = {made.name: [made] for made in segments if made.name}
        for suffix in (".scales", ".biases"):
            for name in [name for name in named if name.endswith(suffix)]:
                if (codes := name.removesuffix(suffix) + ".weight") in named:
                    named[codes] += named.pop(name)
        yield from (WrittenPart(path, "", (made,)) for made in segments if not made.name)
        yield from (WrittenPart(path, name, tuple(parts)) for name, parts in named.items())


def compare(
    folder: Path, records: Mapping[str, FileRecord], plan: Plan, damaged: set[tuple[str, str]], budget: int
) -> tuple[list[Weight], list[Fault]]:
    # Literal bytes have no name, so they go by their offset.
    planned = {(a.path, s.name or s.offset): s.tensor for a in plan.artifacts for s in lay_out(a)}
    manifests = {manifest.path for manifest in plan.manifests}
    built = [entry for entry in entries(records) if entry.file not in manifests]
    files = {path: LocalFile.open(folder / path) for path in records if (folder / path).is_file()}
    meter = Meter(budget)

    def judge(entry: WrittenPart) -> Weight:
        weight = entry.weight(damaged)
        parts = {}
        stored = []
        for made in entry.segments:
            tensor = planned.get((entry.file, made.name or made.offset))
            if tensor is None or tensor.nbytes != made.size:
                return replace(weight, status="differs")
            parts[made.name] = tensor
            if entry.is_weight and weight.status == "ok":
                stored.append(Stored(tensor.shape, tensor.dtype, files[entry.file], made.offset, made.name))
        try:
            measure = meter.measure(parts, stored)
        except BadValues:
            return replace(weight, status="differs")
        return _judged(weight, measure, same=measure.digests == {made.name: made.digest for made in entry.segments})

    with ThreadPoolExecutor(max(1, min(usable_cores(), budget // (4 * DECODER_BYTES)))) as pool:
        try:
            judged = list(zip(built, pool.map(judge, built), strict=True))
        finally:
            meter.cancelled.set()
    recorded = {(entry.file, made.name) for entry in built for made in entry.segments}
    extra = dict.fromkeys(
        key if isinstance(key, str) else path for path, key in planned if _is_new(path, key, recorded)
    )
    weights = [weight for entry, weight in judged if entry.is_weight]
    others = dict.fromkeys(entry.file for entry, weight in judged if not entry.is_weight and weight.status == "differs")
    return weights, list(_faults(weights, list(others), list(extra)))


def _is_new(path: str, key: str | int, recorded: set[tuple[str, str]]) -> bool:
    return (path, key if isinstance(key, str) else "") not in recorded


def _judged(weight: Weight, measure: Measure, *, same: bool) -> Weight:
    weight = replace(weight, type=measure.label, elements=measure.elements or None)
    if measure.decoded:
        norm = math.sqrt(measure.signal)
        error, limit = (math.sqrt(squares) / (norm or 1) for squares in (measure.noise, measure.explained))
        weight = replace(weight, norm=norm, error=error if math.isfinite(error) else None, limit=limit)
        if not error <= limit:
            weight = replace(weight, status="inaccurate")
    return weight if same else replace(weight, status="differs")


def _faults(weights: Sequence[Weight], others: Sequence[str], extra: Sequence[str]) -> Iterator[Fault]:
    remedy = "The source has changed or is another model, or another version of convlib made this output."
    if names := [weight.name for weight in weights if weight.status == "differs"]:
        yield Fault("source", f"The source gives other values for {some(names)}. {remedy}", None, tuple(names))
    if others:
        yield Fault("source", f"The source gives other text or headers for {some(others)}. {remedy}")
    if extra:
        yield Fault("source", f"The source also gives {some(extra)}, which the output lacks. {remedy}")
    if wrong := [weight for weight in weights if weight.status == "inaccurate"]:
        errors = some(
            f"{w.name} ({percent(w.error) or 'NaN'}, where {w.type} explains {percent(w.limit)})" for w in wrong
        )
        message = f"The error is far beyond what the encoding explains in {errors}. Do not use this model."
        yield Fault("error", message, None, tuple(weight.name for weight in wrong))
