"""A repository's addresses, on the Hub and in the Hub's cache on this machine.

The settings are huggingface_hub's, read without importing it, which a build with nothing to do has no time for.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlsplit

WEIGHTS = (".safetensors", ".gguf")


def _offline() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def _hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser().absolute()


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    """As the user named it."""
    endpoint: str
    folder: Path
    """Its place in the Hub's cache, which need not exist."""
    online: bool
    """False once it is known that the Hub gives nothing."""

    @classmethod
    def named(cls, name: str, revision: str) -> Self:
        endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        folder = _hub_cache() / f"models--{name.replace('/', '--')}"
        return cls(name, revision, endpoint.rstrip("/"), folder, not _offline())

    @property
    def reference(self) -> Path:
        """The file in which huggingface_hub keeps the revision's commit."""
        return self.folder / "refs" / self.revision

    def serves(self, url: str) -> bool:
        """Whether the URL is the Hub's own, and so may be sent the token."""
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def partial_files(self, digest: str = "*") -> list[Path]:
        return list(self.folder.glob(f"blobs/{digest}.*.incomplete"))

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Remote:
    """One file at one commit."""

    repository: Repository
    commit: str
    path: str
    size: int
    digest: str
    """The SHA-256 of a large file, or Git's SHA-1 of a small one. It is also the file's name in the Hub's cache."""

    @property
    def url(self) -> str:
        return f"{self.repository.endpoint}/{self.repository.name}/resolve/{self.commit}/{quote(self.path)}"

    @property
    def blob(self) -> Path:
        return self.repository.folder / "blobs" / self.digest

    @property
    def pointer(self) -> Path:
        return self.repository.snapshot(self.commit) / self.path

    def __str__(self) -> str:
        return f"{self.path} of {self.repository.name}"
