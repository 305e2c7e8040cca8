"""A repository's addresses, on the Hub and in the Hub's cache on this machine.

The settings are huggingface_hub's, read without importing it, which a build with nothing to do has no time for.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote


def offline() -> bool:
    setting = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return setting.upper() in ("1", "ON", "YES", "TRUE")


def hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser().absolute()


@dataclass(frozen=True)
class Repository:
    name: str
    endpoint: str
    folder: Path
    """Its place in the Hub's cache, which need not exist."""

    @classmethod
    def named(cls, name: str) -> Self:
        endpoint = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        return cls(name, endpoint.rstrip("/"), hub_cache() / f"models--{name.replace('/', '--')}")

    def api_url(self, route: str, revision: str) -> str:
        return f"{self.endpoint}/api/models/{self.name}/{route}/{quote(revision, safe='')}"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit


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


def new_hasher(remote: Remote) -> Any:
    return hashlib.sha256() if len(remote.digest) == 64 else hashlib.sha1(b"blob %d\0" % remote.size)


def partial_path(destination: Path) -> Path:
    return destination.with_name(f"{destination.name}.convlib.incomplete")
