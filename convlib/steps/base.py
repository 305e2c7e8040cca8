"""What a Step is. Each becomes a doit task, which every task that reads its outputs depends on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import ClassVar

from convlib.tensor.stored import Stored


class Step(ABC):
    """Subclasses are frozen dataclasses with `eq=False`. A file that a Step makes names it as its `producer`."""

    queue: ClassVar[str] = ""
    """Steps of one queue run one after another, in the order in which they are needed."""
    idle: ClassVar[bool] = False
    """It only waits for another program, so a build starts on its guess meanwhile."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The end of its task's name, such as `download:model.safetensors`."""

    @abstractmethod
    def reason(self) -> str:
        """Why it must run, or nothing if it is done. It reads no weights and makes no request."""

    @abstractmethod
    def run(self, cancelled: Event) -> None:
        """Do the work, once the producers of its leaves are done. A stop at any point must leave nothing wrong."""

    @property
    def leaves(self) -> Sequence[Stored]:
        """The stored tensors that it reads."""
        return ()

    @property
    def disk_needed(self) -> Mapping[Path, int]:
        """The bytes that it will still write, by the folder that they go to."""
        return {}

    def notes(self) -> Sequence[str]:
        """What the user should hear once it is done. For one of a Plan's `steps`, raising stops the publishing."""
        return ()

    def forget(self) -> None:  # noqa: B027
        """Drop what convlib keeps of the result, so that it runs again."""


def producers(leaves: Iterable[Stored]) -> list[Step]:
    """The Steps that make the files of these leaves, in the order of their first use."""
    files = dict.fromkeys(leaf.file for leaf in leaves)
    return list(dict.fromkeys(file.producer for file in files if file.producer))


def complete(step: Step) -> None:
    """Run a Step, and those before it, in this thread. It is for reports, which have no graph of tasks."""
    if step.reason():
        for earlier in producers(step.leaves):
            complete(earlier)
        step.run(Event())
