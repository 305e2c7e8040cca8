"""Watching a folder that another program is filling.

A model planned before the folder is complete is a guess, good only for starting early. What gets published is always
planned again from the complete folder, so a wrong guess or a late tokenizer costs time and nothing else.
"""

import json
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convlib.cache import remembered
from convlib.errors import ConvlibError, some
from convlib.files import LocalFile, SourceFile
from convlib.formats.safetensors import Header, read_header
from convlib.model import Model
from convlib.sources.checkpoint import IN_PROGRESS, expected_paths, read_checkpoint, read_index
from convlib.sources.folder import list_local, origin_of
from convlib.tensor.dtypes import ITEM_SIZES
from convlib.tensor.stored import Stored

POLL = 0.25
QUIET = 2.0
"""How many seconds a complete folder must stay unchanged. Nothing lists the side files, which often come last."""
QUIET_WITHOUT_TOKENIZER = 15.0
ABANDONED = 60.0
"""A partial download that has not grown for this long is a leftover."""
ZEROS = 32 << 10
PROBES = 2048

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Absent(SourceFile):
    """A shard that has not arrived. It can be planned with, and never read."""

    name: str
    size: int = 0
    identity: None = None

    @property
    def at_hand(self) -> bool:
        return False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        raise ConvlibError(f"{self.name} has not arrived.")


def arrivals(path: Path) -> Iterator[Model]:
    """A guess at the model each time that more of it can be converted. Ends when the folder is complete."""
    told, since = "", time.monotonic()
    seen: dict[str, tuple[int, ...]] = {}
    offered = seen
    while True:
        listing, shards, lacking = _look(path)
        if (stamps := {name: file.seen for name, file in listing.items()}) != seen:
            seen, since = stamps, time.monotonic()
        if not lacking:
            # Clocks differ across a network file system, so our own watch counts too.
            quiet = max(time.monotonic() - since, time.time() - max(file.seen[2] for file in listing.values()) / 1e9)
            has_tokenizer = any(name.startswith(("tokenizer.", "vocab.", "adapter_")) for name in listing)
            if quiet > (QUIET if has_tokenizer or path.is_file() else QUIET_WITHOUT_TOKENIZER):
                return
            lacking = "" if has_tokenizer else "a tokenizer, in case one is still to come"
        if lacking and lacking != told:
            log.warning("Waiting in %s for %s.", path, told := lacking)
        usable = {name: seen[name] for name in listing if name in shards or name.endswith(".json")}
        if lacking and shards and usable != offered:
            offered = usable
            if model := _guess(path, listing, shards):
                yield model
                continue
        time.sleep(POLL)


def _look(path: Path) -> tuple[dict[str, LocalFile], dict[str, Header], str]:
    """The files, the headers of the shards that are whole, and what is still to come."""
    try:
        if half_written := [file.name for file in path.glob("*.safetensors.index.json") if _is_cut_short(file)]:
            return {}, {}, half_written[0]
        listing = list_local(path) if path.exists() else {}
        if not any(name.endswith((".safetensors", ".safetensors.index.json")) for name in listing):
            return listing, {}, "a .safetensors file"
        shards, lacking = {}, []
        for name in sorted(expected_paths(origin_of(path), listing, read_index(listing))):
            header = _whole_header(listing[name]) if name in listing else ""
            if isinstance(header, Header):
                shards[name] = header
            else:
                lacking.append(name + header)
        if path.is_dir() and not listing.keys() & {"config.json", "adapter_config.json"}:
            lacking.insert(0, "config.json")
        lacking += [f"{name} (half written)" for name, file in listing.items() if _is_cut_short(file.path)]
        return listing, shards, some(lacking or _downloads_under_way(path), 3)
    except FileNotFoundError:
        return {}, {}, "files that are being renamed"


def _is_cut_short(path: Path) -> bool:
    """Whether a JSON file does not parse yet."""

    def parse(file: LocalFile) -> bytes:
        with suppress(ConvlibError, ValueError, RecursionError):
            json.loads(file.read())
            return b""
        return b"no"

    return path.suffix == ".json" and _once("json", LocalFile.open(path), parse)


def _once(kind: str, file: LocalFile, finding: Callable[[LocalFile], bytes]) -> bool:
    """Whether something is found in the file. One that has settled is not searched at every look."""
    return bool(remembered(kind, file.identity, lambda: finding(file)) if file.identity else finding(file))


def _downloads_under_way(path: Path) -> list[str]:
    # `hf download` keeps its partial files apart, with --local-dir and without.
    files = [*path.glob("*"), *path.glob(".cache/huggingface/download/*")]
    files += path.parents[1].glob("blobs/*") if path.parent.name == "snapshots" else []
    partial = (file for file in files if file.name.endswith(IN_PROGRESS))
    return sorted(file.name for file in partial if time.time() - file.stat().st_mtime < ABANDONED)


def _whole_header(file: LocalFile) -> Header | str:
    """The header, or a remark on why the shard cannot be read yet."""
    try:
        header = read_header(file)
        if file.path.with_name(f"{file.path.name}.aria2").exists():
            return " (aria2 is writing it)"
        if _once("gaps", file, _gaps):
            return " (it has a run of zeros, as a preallocated file does; if it is complete, leave out `wait`)"
    except ConvlibError:
        return " (half written)"
    return header


def _gaps(file: LocalFile) -> bytes:
    """Not empty if the file has a hole, or a long run of zeros at one of many places."""
    with file.path.open("rb") as opened:
        if os.lseek(opened.fileno(), 0, os.SEEK_HOLE) < file.size:
            return b"hole"
    places = range(file.size - ZEROS, 0, -max(ZEROS // 2, file.size // PROBES))
    return b"zeros" * any(not any(file.read(at, 16)) and not any(file.read(at, ZEROS)) for at in places)


def _guess(path: Path, listing: Mapping[str, SourceFile], shards: Mapping[str, Header]) -> Model | None:
    """The model, if every missing tensor's shape can be told from another layer or from the config."""
    with suppress(ConvlibError, FileNotFoundError, KeyError):
        config, weight_map = listing["config.json"].read_json(), read_index(listing)
        # The last layer stands for the rest, since models that differ by layer mostly do so in the first few.
        known = {
            _without_numbers(name): tensor for header in shards.values() for name, tensor in header.tensors.items()
        }
        absent = {name: Absent(name) for name in set(weight_map.values()) - shards.keys()}
        headers: dict[SourceFile, Header] = {listing[name]: header for name, header in shards.items()}
        headers |= {file: Header({}, {}) for file in absent.values()}
        for name, shard in weight_map.items():
            if file := absent.get(shard):
                like = known.get(_without_numbers(name))
                shape, dtype = (like.shape, like.dtype) if like else _from_config(name, config, list(known.values()))
                headers[file].tensors[name] = Stored(shape, dtype, file, file.size, name)
                file.size += math.prod(shape) * ITEM_SIZES[dtype]
        if weight_map:
            return read_checkpoint(
                origin_of(path), {**listing, **absent}, lambda files: map(headers.__getitem__, files)
            )
    return None


def _without_numbers(name: str) -> str:
    return re.sub(r"\.[0-9]+\.", ".#.", name)


def _from_config(name: str, config: Mapping[str, Any], others: Sequence[Stored]) -> tuple[tuple[int, ...], str]:
    """The tensors that a language model has only one of. Raises KeyError for any other."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    table, norm = ("vocab_size", "hidden_size"), ("hidden_size",)
    keys = {"embed_tokens": table, "lm_head": table, "norm": norm}[name.removesuffix(".weight").rpartition(".")[2]]
    shape = tuple(text[key] for key in keys)
    vectors = [tensor.dtype for tensor in others if len(tensor.shape) == 1]
    if not vectors or not all(type(length) is int and length > 0 for length in shape):
        raise KeyError(name)
    return shape, max(vectors, key=vectors.count)
