"""A Hub file's two Steps. They are apart so that hashing one file never holds up the download of the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from convlib.sources.hub.blob import Blob
from convlib.steps import Step


@dataclass(frozen=True, eq=False)
class Download(Step):
    blob: Blob

    queue = "downloads"

    @property
    def name(self) -> str:
        return f"download:{self.blob.remote.path}"

    @property
    def disk_needed(self) -> Mapping[Path, int]:
        remote = self.blob.remote
        # What a killed run left of the file is removed first.
        left = sum(part.stat().st_size for part in remote.repository.partial_files(remote.digest))
        return {} if self.blob.path else {remote.blob.parent: max(0, remote.size - left)}

    def reason(self) -> str:
        return "" if self.blob.path else "it is not in the Hub's cache"

    def run(self, cancelled: Event) -> None:
        self.blob.download(cancelled)


@dataclass(frozen=True, eq=False)
class Check(Step):
    """Without a download, as with `stream`, a damaged copy is left as it is, and the file is read from the Hub."""

    blob: Blob
    download: Download | None

    @property
    def name(self) -> str:
        return f"check:{self.blob.remote.path}"

    @property
    def needs(self) -> Sequence[Step]:
        return [self.download] if self.download else []

    def reason(self) -> str:
        copy = self.blob.open()
        if not copy:
            return self.download.reason() if self.download else ""
        sound = self.blob.is_sound(copy)
        if sound is None:
            return "it has not been checked since it last changed"
        return "it was edited or damaged in the Hub's cache" if self.download and not sound else ""

    def run(self, cancelled: Event) -> None:
        if self.download:
            self.blob.make_sound(cancelled)
        elif (copy := self.blob.open()) and not self.blob.check(copy, cancelled):
            self.blob.notes.append(
                f"{self.blob.fault}, so it was read from the Hub. Delete {copy.path} if it is no edit."
            )

    def notes(self) -> Sequence[str]:
        return self.blob.notes
