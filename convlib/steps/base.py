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
        """Do the work, once those that it needs are done. A stop at any point must leave nothing wrong."""

    @property
    def leaves(self) -> Sequence[Stored]:
        """The stored tensors that it reads."""
        return ()

    @property
    def needs(self) -> Sequence[Step]:
        """The Steps that must be done first."""
        return producers(self.leaves)

    @property
    def has_result(self) -> bool:
        """Whether `forget` has anything to drop."""
        return False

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


def with_needs(steps: Iterable[Step], *, pending: bool) -> list[Step]:
    """The Steps, each after all that it needs. With `pending`, one that is done is left out with its needs."""
    found: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in found and (not pending or step.reason()):
            for earlier in step.needs:
                visit(earlier)
            found[step] = None

    for step in steps:
        visit(step)
    return list(found)


def complete(step: Step) -> None:
    """Run a Step, and those before it, in this thread. It is for reports, which have no graph of tasks."""
    for each in with_needs([step], pending=True):
        if each.reason():
            each.run(Event())
