"""What a target hands to the build: files whose every offset is known before any work."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from typing import Any

from convlib.files import SourceFile
from convlib.steps import Step
from convlib.tensor.base import Tensor
from convlib.tensor.stored import file_bytes


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor's place in a file."""

    name: str
    tensor: Tensor
    piece: str = ""
    """Slots with the same label are one task. Literal bytes go with the empty label."""


@dataclass(frozen=True)
class Artifact:
    path: str
    """Relative to the output folder."""
    parts: Sequence[bytes | Slot]
    last: bool = False
    """Loaders cannot open the model without this file, so it is withdrawn first and published last."""
    sha256: bool = False
    """Take the finished file's SHA-256, for a Manifest."""

    @property
    def size(self) -> int:
        return sum(part.tensor.nbytes if isinstance(part, Slot) else len(part) for part in self.parts)

    @property
    def slots(self) -> list[Slot]:
        return [part for part in self.parts if isinstance(part, Slot)]


@dataclass(frozen=True)
class Manifest:
    """A small file that describes the finished artifacts."""

    path: str
    render: Callable[[Mapping[str, str]], bytes]
    """Given the SHA-256 of each artifact that asked for one, by path."""


@dataclass(frozen=True)
class Plan:
    """One output folder. The build adds conversion.json."""

    artifacts: Sequence[Artifact]
    manifests: Sequence[Manifest] = ()
    steps: Sequence[Step] = ()
    """What must be done before publishing, beyond the producers of the artifacts' tensors. Their notes are shown."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """The target's own fields in conversion.json."""
    notes: Sequence[str] = ()
    """What the user should hear, such as fallbacks."""
    usage: str = ""
    """The command that runs the model. `{output}` stands for the folder, and is quoted for the shell."""
    claims: Sequence[str] = ()
    """Patterns of files that a loader would take for part of this model, such as `*.safetensors`."""
    siblings: Sequence[str] = ()
    """Patterns of files that hold other variants whole, such as `*.gguf`. Unless claimed, those stay in the folder."""
    may_join_source: bool = False
    """Its files stand alone, so the folder may be, or hold, the source's. No file of the source is ever replaced."""

    def is_claimed(self, path: str) -> bool:
        return any(fnmatch(path, pattern) for pattern in self.claims)

    def is_sibling(self, path: str) -> bool:
        return any(fnmatch(path, pattern) for pattern in self.siblings) and not self.is_claimed(path)


def json_bytes(value: Any, *, sort_keys: bool = False) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()


def json_artifact(path: str, value: Any, *, last: bool = False) -> Artifact:
    return Artifact(path, [json_bytes(value)], last=last)


def copied(files: Mapping[str, SourceFile]) -> list[Artifact]:
    """Each file, byte for byte."""
    return [Artifact(path, [Slot(path, file_bytes(file))]) for path, file in files.items()]
