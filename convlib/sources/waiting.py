"""Watching a folder that another program is filling.

A model planned before the folder is complete is a guess, good only for starting early. What gets published is always
planned again from the complete folder, so a wrong guess or a late tokenizer costs time and nothing else.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Event

from convlib.cache import remembered
from convlib.errors import Cancelled, ConvlibError, some
from convlib.files import LocalFile, SourceFile
from convlib.formats.gguf.names import is_gguf
from convlib.formats.safetensors import Header, Incomplete, read_header
from convlib.model import Model
from convlib.sources import kinds
from convlib.sources.checkpoint import Reading
from convlib.sources.folder import LocalListing, list_local
from convlib.sources.gaps import has_gap
from convlib.sources.guessing import guess_model
from convlib.sources.listing import legible
from convlib.steps import Awaiting, Step

POLL = 0.25
QUIET = 2.0
"""How many seconds a complete folder must stay unchanged. Nothing lists the side files, which often come last."""
QUIET_WITHOUT_TOKENIZER = 15.0
ABANDONED = 60.0
"""A partial download that has not grown for this long is a leftover."""
WEIGHTS = "a .safetensors file"
PREALLOCATED = "it has a run of zeros, as a preallocated file does; if it is complete, leave out `wait`"

Stamps = dict[str, tuple[int, ...]]

log = logging.getLogger(__name__)


def await_model(path: Path) -> Model | Awaiting[Model]:
    """The model if its folder is complete, and else a Step that waits until more of it is there."""
    watch = _Watch(path)
    watch.look()
    return watch.outcome()


@dataclass(frozen=True)
class _Look:
    """The folder at one moment."""

    lacking: str
    """What is still to come. It is empty while a folder that looks complete is given time to prove it."""
    model: Model | None = None
    """As much of it as could be read."""
    weight_map: dict[str, str] = field(default_factory=dict)
    whole: dict[str, Header] = field(default_factory=dict)
    """The shards that can be converted."""
    usable: Stamps = field(default_factory=dict)
    """What a guess would rest on."""
    complete: bool = False


@dataclass(frozen=True, eq=False)
class Arrival(Step):
    """It ends when the folder is complete, or a better guess can be made."""

    watch: _Watch
    start: _Look

    idle = True

    @property
    def name(self) -> str:
        return f"wait:{legible(self.watch.path.name)}"

    def reason(self) -> str:
        latest = self.watch.latest
        if latest.complete or (latest.whole and latest.usable != self.start.usable):
            return ""
        return f"it waits for {latest.lacking or 'the folder to stop changing'}"

    def run(self, cancelled: Event) -> None:
        while self.reason():
            self.watch.tell()
            time.sleep(POLL)
            if cancelled.is_set():
                raise Cancelled
            self.watch.look()


@dataclass(eq=False)
class _Watch:
    path: Path
    latest: _Look = field(default_factory=lambda: _Look(WEIGHTS))
    _told: str = ""
    _seen: Stamps = field(default_factory=dict)
    _seen_since: float = 0.0
    _headers: dict[Path, tuple[LocalFile, Header]] = field(default_factory=dict)

    def outcome(self) -> Model | Awaiting[Model]:
        look = self.latest
        if look.model and look.complete:
            return look.model
        step = Arrival(self, look)

        def guess() -> Model | None:
            return guess_model(look.model, look.weight_map, look.whole, step) if look.model else None

        return Awaiting([step], self.outcome, guess)

    def tell(self) -> None:
        if self.latest.lacking and self.latest.lacking != self._told:
            self._told = self.latest.lacking
            log.warning("Waiting in %s for %s.", legible(str(self.path)), self._told)

    def look(self) -> None:
        """Raises what no waiting can mend."""
        seen = None
        try:
            listing = list_local(self.path)
            seen = _stamps(listing.files)
            self.latest = self._look(listing)
        except (ConvlibError, FileNotFoundError):
            if seen is not None and self.path.exists() and seen == _stamps(list_local(self.path).files):
                raise
            self.latest = _Look(WEIGHTS if seen is None else "files that are being written")

    def _look(self, listing: LocalListing) -> _Look:
        # A shard that has not changed stays the same object, and so its header serves again.
        kept = {name: self._unchanged(file) for name, file in listing.files.items()}
        reading = Reading(replace(listing, files=kept, read_headers=self._read_headers), lenient=True)
        model = reading.read("model")
        stamps = _stamps({**kept, **listing.nested})
        quiet = self._quiet_for(stamps)
        lacking = _lacking(reading)
        for file in model.weight_files:
            if file.name not in lacking and isinstance(file, LocalFile) and _is_preallocated(file, model):
                lacking[file.name] = f"{file.name} ({PREALLOCATED})"
        whole = {path: header for path, header in reading.headers.items() if legible(path) not in lacking}
        usable = {name: stamp for name, stamp in stamps.items() if name in whole or name.endswith(".json")}
        weight_map = reading.weights.listed.weight_map if reading.weights else {}
        look = _Look(some(lacking.values() or _downloads_under_way(self.path), 3), model, weight_map, whole, usable)
        if look.lacking:
            return look
        has_tokenizer = any(kinds.carried_kind(path) is kinds.VOCABULARY for path in model.files)
        if has_tokenizer or listing.named or model.gguf:
            return replace(look, complete=quiet > QUIET)
        if quiet > QUIET_WITHOUT_TOKENIZER:
            return replace(look, complete=True)
        return replace(look, lacking="a tokenizer, in case one is still to come")

    def _quiet_for(self, stamps: Stamps) -> float:
        """The seconds since any file changed. Clocks differ across a network file system, so our own counts too."""
        if stamps != self._seen:
            self._seen, self._seen_since = stamps, time.monotonic()
        last_change = max((ctime for _, _, ctime, _ in stamps.values()), default=0) / 1e9
        return max(time.monotonic() - self._seen_since, time.time() - last_change)

    def _unchanged(self, file: SourceFile) -> SourceFile:
        if isinstance(file, LocalFile) and file.path in self._headers:
            earlier, _ = self._headers[file.path]
            if (earlier.seen, earlier.identity) == (file.seen, file.identity):
                return earlier
        return file

    def _read_headers(self, files: list[LocalFile]) -> Iterator[Header]:
        for file in files:
            if file.path not in self._headers or self._headers[file.path][0] is not file:
                self._headers[file.path] = file, read_header(file)
            yield self._headers[file.path][1]


def _stamps(files: Mapping[str, SourceFile | None]) -> Stamps:
    return {name: file.seen for name, file in files.items() if isinstance(file, LocalFile)}


def _lacking(reading: Reading) -> dict[str, str]:
    """What to say of each file that is not whole yet, by its name."""
    listing, shards = reading.listing, reading.weights.paths if reading.weights else ()
    if not reading.weights and not any(".safetensors" in path for path in listing.top):
        return {WEIGHTS: WEIGHTS}
    lacking = {}
    for fault in reading.faults:
        if not isinstance(fault.error, Incomplete) and fault.path not in shards:
            raise fault.error
        name = legible(fault.path or "more files")
        lacking[name] = f"{name} (unfinished)" if fault.path and listing.find(fault.path) else name
    needs_config = not listing.named and not any(map(is_gguf, shards))
    if needs_config and not listing.find(kinds.CONFIG):
        return {kinds.CONFIG: kinds.CONFIG} | lacking
    return lacking


def _is_preallocated(file: LocalFile, model: Model) -> bool:
    def search() -> bytes:
        leaves = (leaf for tensor in model.tensors.values() for leaf in tensor.leaves if leaf.file is file)
        return b"gap" if has_gap(file, leaves) else b""

    return bool(remembered("zero-runs", file.identity, search) if file.identity else search())


def _downloads_under_way(path: Path) -> list[str]:
    # `hf download` keeps its partial files apart, with --local-dir and without.
    files = [*path.glob("*"), *path.glob(".cache/huggingface/download/*")]
    files += path.parents[1].glob("blobs/*") if path.parent.name == "snapshots" else []
    partial = (file for file in files if file.name.endswith(kinds.IN_PROGRESS) and not file.name.startswith("._"))
    return sorted(legible(file.name) for file in partial if time.time() - file.lstat().st_mtime < ABANDONED)
