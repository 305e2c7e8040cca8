"""PEFT's `rank_pattern` and `alpha_pattern`: regular expressions that give some modules a value of their own."""

import json
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from convlib.errors import ConvlibError
from convlib.model.config import Config, setting

CPU_SECONDS = 1
# A match cannot be interrupted in a thread, so one that might not end is tried first in a process of its own.
TRIAL = f"""
import json, re, signal, sys
patterns, modules = json.load(sys.stdin)
for pattern in patterns:
    print(flush=True)
    signal.setitimer(signal.ITIMER_VIRTUAL, {CPU_SECONDS})
    list(map(re.compile(pattern).fullmatch, modules))
"""


@dataclass(frozen=True)
class Patterns:
    values: dict[re.Pattern[str], float]

    @classmethod
    def read(cls, config: Config, key: str, file: str, modules: Collection[str]) -> Self:
        table = setting(config, key, dict, {}, file)
        if endless := _first_endless([text for text in table if _may_backtrack(text)], modules):
            raise ConvlibError(
                f"{endless!r:.60} in {key} of {file} takes over {CPU_SECONDS} second to match the modules' names. "
                "Write it without repeats inside repeats."
            )
        try:
            return cls({re.compile(_anchored(text)): setting(table, text, float, file=file) for text in table})
        except (re.error, OverflowError, RecursionError) as error:
            raise ConvlibError(f"{key} in {file} has a key that is not a regular expression: {error}.") from None

    def value(self, module: str, default: float) -> float:
        """That of the first pattern that matches."""
        return next((value for pattern, value in self.values.items() if pattern.fullmatch(module)), default)


def _anchored(text: str) -> str:
    return rf"(?:.*\.)?(?:{text})"


def _may_backtrack(text: str) -> bool:
    """Two choices or repeats take at most the cube of a name's length, unless a group is repeated."""
    choices = re.findall(r"[*+?{|]", text)
    return len(choices) > 2 or re.search(r"\)[*+{]", text) is not None


def _first_endless(texts: list[str], modules: Collection[str]) -> str | None:
    if not texts:
        return None
    import signal
    import subprocess

    request = json.dumps([list(map(_anchored, texts)), list(modules)]).encode()
    trial = subprocess.run([sys.executable, "-I", "-S", "-c", TRIAL], input=request, capture_output=True)
    begun = trial.stdout.count(b"\n")
    return texts[begun - 1] if trial.returncode == -signal.SIGVTALRM else None
