"""Checking a folder's bytes against its conversion.json. It needs no source, and trusts no timestamp."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from convlib.engine.digests import range_digest
from convlib.engine.local import usable_cores
from convlib.engine.provenance import PROVENANCE, FileRecord
from convlib.engine.receipts import SegmentRecord
from convlib.errors import ConvlibError, some
from convlib.files import LocalFile
from convlib.formats.safetensors import LFS_POINTER
from convlib.reports.verify.report import Fault
from convlib.sources.weights import read_index

WEIGHT_FILES = (".safetensors", ".gguf")
INDEX_FILES = ".safetensors.index.json"
MOST_READERS = 8


@dataclass(frozen=True)
class Integrity:
    faults: list[Fault]
    notes: list[str]
    damaged: set[tuple[str, str]]
    """The file and name of each segment that is not as it was built."""


def check_integrity(folder: Path, records: Mapping[str, FileRecord]) -> Integrity:
    files = {path: LocalFile.open(folder / path) for path in records if (folder / path).is_file()}
    segments = [(path, segment) for path, record in records.items() for segment in record.with_offsets()]
    with ThreadPoolExecutor(min(usable_cores(), MOST_READERS)) as pool:
        verdicts = list(pool.map(lambda item: item[0] in files and _holds(files[item[0]], item[1]), segments))
    broken: dict[str, list[SegmentRecord]] = {path: [] for path in records}
    for (path, segment), intact in zip(segments, verdicts, strict=True):
        if not intact:
            broken[path].append(segment)

    faults = []
    for path, record in records.items():
        if path not in files:
            faults.append(Fault("missing", f"{path} is missing.", path, _tensors(path, broken[path])))
        elif broken[path] or files[path].size != record.size:
            faults.append(_diagnose(path, files[path], broken[path], records))
        elif path.endswith(".safetensors"):
            faults += _loading_faults(folder, path, record)

    # Loaders take every safetensors file for part of the model, but open a GGUF file by its name.
    globbed = (".safetensors", INDEX_FILES) if any(path.endswith(".safetensors") for path in records) else ()
    unlisted = sorted(path.name for path in folder.glob("[!.]*") if path.name not in records)
    for path in (path for path in unlisted if path.endswith(globbed)):
        faults.append(Fault("stray", f"{path} is no part of this model, but loaders may read it. Remove it.", path))
    beside = [path for path in unlisted if path.endswith(WEIGHT_FILES) and not path.endswith(globbed)]
    notes = [f"Not listed in {PROVENANCE}, so not checked: {some(beside)}."] if beside else []
    for path in (path for path in files if path.endswith(INDEX_FILES)):
        faults += _index_faults(path, files[path], records)
    return Integrity(faults, notes, {(path, segment.name) for path in records for segment in broken[path]})


def _holds(file: LocalFile, segment: SegmentRecord) -> bool:
    return (
        segment.offset + segment.size <= file.size
        and range_digest(file, segment.offset, segment.size) == segment.digest
    )


def _loading_faults(folder: Path, path: str, record: FileRecord) -> list[Fault]:
    """The format's own library has the last word on whether a shard can be opened."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / path, framework="numpy") as shard:
            found = set(shard.keys())
    except SafetensorError as error:
        return [Fault("damaged", f"{path} is as it was built, but safetensors cannot open it: {error}.", path)]
    names = {name for name, _, _ in record.segments if name}
    # A copied file, such as a Dense layer's weights, is one segment.
    if names != {path} and (wrong := sorted(found ^ names)):
        return [Fault("damaged", f"The header of {path} and {PROVENANCE} disagree on {some(wrong)}.", path)]
    return []


def _tensors(path: str, segments: list[SegmentRecord] | tuple[SegmentRecord, ...]) -> tuple[str, ...]:
    return tuple(segment.name for segment in segments if segment.name and segment.size and path.endswith(WEIGHT_FILES))


def _diagnose(path: str, file: LocalFile, broken: list[SegmentRecord], records: Mapping[str, FileRecord]) -> Fault:
    record, names = records[path], _tensors(path, broken)
    if not path.endswith(WEIGHT_FILES):
        return Fault("damaged", f"{path} has changed since it was built.", path)
    for other, its in records.items():
        if other != path and its.size == file.size and all(_holds(file, segment) for segment in its.with_offsets()):
            return Fault("swapped", f"{path} holds what belongs in {other}.", path, names)
    if file.size >= len(LFS_POINTER) and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
        return Fault("missing", f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.", path, names)
    in_header = any(not segment.name and not segment.offset for segment in broken)
    damage = some(["its header", *names] if in_header else names)
    if file.size != record.size:
        length = f"{path} has {file.size:,} bytes in place of {record.size:,}"
        return Fault("damaged", length + (f", which affects {damage}." if damage else "."), path, names)
    # Damage rarely reaches most tensors of a file and spares its size. Another build may share a few, such as norms.
    if (
        len(names) > 1
        and 2 * sum(segment.size for segment in broken) > record.size
        and 2 * len(names) > len(record.segments)
    ):
        return Fault("swapped", f"{path} seems to come from another build, as it differs in {damage}.", path, names)
    return Fault("damaged", f"{path} is damaged in {damage or 'its padding'}.", path, names)


def _index_faults(path: str, file: LocalFile, records: Mapping[str, FileRecord]) -> Iterator[Fault]:
    shards = {shard: record for shard, record in records.items() if shard.endswith(".safetensors") and "/" not in shard}
    homes = {name: shard for shard, record in shards.items() for name, _, _ in record.segments if name}
    try:
        listed = read_index(file).weight_map
    except ConvlibError as error:
        yield Fault("index", str(error), path)
        return
    if wrong := sorted(name for name in homes.keys() | listed.keys() if homes.get(name) != listed.get(name)):
        first = f"{wrong[0]} in {listed.get(wrong[0], 'no file')}, but it is in {homes.get(wrong[0], 'no file')}"
        rest = f" It is also wrong about {some(wrong[1:])}." if wrong[1:] else ""
        yield Fault("index", f"{path} puts {first}.{rest}", path, tuple(wrong))
