"""A Model or a Plan that cannot be known until some Steps have run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from convlib.steps.base import Step, complete

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Awaiting(Generic[T]):
    steps: Sequence[Step]
    then: Callable[[], T | Awaiting[T]]
    """Called once, when the steps are done."""
    guess: Callable[[], T | Awaiting[T] | None] = lambda: None
    """The likeliest outcome. A dry run shows it, and it is never published."""


def after(value: T | Awaiting[T], function: Callable[[T], U | Awaiting[U]]) -> U | Awaiting[U]:
    """Apply a function to the value, now if it is known and else when it is."""
    if not isinstance(value, Awaiting):
        return function(value)

    def guess() -> U | Awaiting[U] | None:
        likely = value.guess()
        return None if likely is None else go_on(likely)

    def go_on(outcome: Any) -> U | Awaiting[U]:
        return after(outcome, function)

    return Awaiting(value.steps, lambda: go_on(value.then()), guess)


def guessed(value: T | Awaiting[T] | None) -> T | None:
    while isinstance(value, Awaiting):
        value = value.guess()
    return value


def settled(value: T | Awaiting[T]) -> T:
    """The value, after running in this thread whatever it awaits."""
    while isinstance(value, Awaiting):
        for step in value.steps:
            complete(step)
        value = value.then()
    return value
