"""The errors that reach users as one line, and the phrases they share."""

from collections.abc import Iterable


class ConvlibError(Exception):
    """A fault that the user can mend. The message is one line: the cause, then the remedy."""


class BadValues(ConvlibError):
    """A tile holds values that cannot be encoded. The message is a predicate, such as "holds NaN or infinity".

    Operations do not know their tensor's name, so the caller puts it in front.
    """

    def about(self, name: str) -> ConvlibError:
        return ConvlibError(f"{name} {self}.")


class Cancelled(Exception):
    """The run was stopped before this work was done."""


def unknown(kind: str, name: str, known: Iterable[str]) -> ConvlibError:
    """The error for a misspelt name, with the nearest known one."""
    from difflib import get_close_matches

    choices = {choice.lower(): choice for choice in known}
    nearest = [f"Did you mean {choices[match]!r}?" for match in get_close_matches(name.lower(), choices, n=1)]
    listed = [] if nearest and len(choices) > 20 else [f"Choose from: {some(choices.values(), 24)}."]
    return ConvlibError(" ".join([f"Unknown {kind} {name!r}.", *nearest, *listed]))


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
