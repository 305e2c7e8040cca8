"""Writing many names as a few patterns, such as `layers.{0..35}.self_attn.{k_proj,v_proj}.weight`."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

Kind = TypeVar("Kind", bound=Hashable)
NUMBER = re.compile(r"(?<![^.\-])([0-9]{1,9})(?![^.\-])")
MOST_RUNS = 6
LONGEST_CHOICE = 64


def patterns(named: Iterable[tuple[str, Kind]]) -> list[tuple[str, Kind, int]]:
    """Each pattern, the kind that all its names have, and their count, in order of first appearance."""
    numbered: dict[tuple[tuple[str, ...], Kind], list[list[str]]] = {}
    for name, kind in named:
        pieces = NUMBER.split(name)
        numbered.setdefault((tuple(pieces[::2]), kind), []).append(pieces[1::2])
    rows = []
    for (texts, kind), members in numbered.items():
        ranges = [_ranges(column) for column in zip(*members, strict=True)]
        name = "".join(text + numbers for text, numbers in zip(texts, [*ranges, ""], strict=True))
        rows.append((tuple(re.split(r"\.(?![^{]*\})", name)), kind, len(members)))
    for from_end in (1, 2):
        rows = _with_choices(rows, from_end)
    return [(".".join(words), kind, count) for words, kind, count in rows]


def _ranges(numbers: Sequence[str]) -> str:
    """As a shell writes them: `{0..35}`, `{0..34..2}` or `{0,3,6..7}`."""
    texts = sorted(set(numbers), key=int)
    steps = {int(after) - int(before) for before, after in pairwise(texts)}
    if len(texts) == 1:
        return texts[0]
    if len(texts) > 3 and len(steps) == 1 and steps != {1}:
        return f"{{{texts[0]}..{texts[-1]}..{steps.pop()}}}"
    runs: list[list[str]] = []
    for text in texts:
        if runs and int(text) == int(runs[-1][-1]) + 1:
            runs[-1][1:] = [text]
        else:
            runs.append([text])
    words = ["..".join(run) for run in runs]
    return "{" + ",".join(words if len(words) <= MOST_RUNS else [*words[: MOST_RUNS - 2], "...", words[-1]]) + "}"


def _with_choices(
    rows: list[tuple[tuple[str, ...], Kind, int]], from_end: int
) -> list[tuple[tuple[str, ...], Kind, int]]:
    """Join rows of one kind that differ only in the word at that place from the end."""
    alike: dict[Hashable, list[tuple[tuple[str, ...], Kind, int]]] = {}
    for row in rows:
        words, kind, _ = row
        at = len(words) - from_end
        joinable = at > 0 and "{" not in words[at]
        alike.setdefault((words[:at], words[at + 1 :], kind) if joinable else row, []).append(row)
    result = []
    for group in alike.values():
        (words, kind, _), at = group[0], len(group[0][0]) - from_end
        choice = ",".join(other[at] for other, _, _ in group) if len(group) > 1 else ""
        if choice and len(choice) <= LONGEST_CHOICE:
            result.append(((*words[:at], f"{{{choice}}}", *words[at + 1 :]), kind, sum(row[2] for row in group)))
        else:
            result += group
    return result
