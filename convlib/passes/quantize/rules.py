"""The `rules` key: an ordered list of a pattern and what to do with the weights that it matches."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from convlib.errors import ConvlibError, unknown

REGEX = "re:"
"""Starts a pattern that is a regular expression."""


@dataclass(frozen=True)
class Rule:
    """Typed as `PATTERN=SETTING`, or as a table with `pattern` and the settings.

    In text, settings are joined by `/` or `,`. Each is `key:value`, or a bare word whose meaning is the target's:
    `*.down_proj=6/group_size:32`, `lm_head=keep`, `attn_v=Q8_0`.
    """

    pattern: str
    words: tuple[str, ...]
    settings: tuple[tuple[str, str], ...]

    def __post_init__(self) -> None:
        if self.pattern.startswith(REGEX):
            try:
                re.compile(self.pattern.removeprefix(REGEX))
            except (re.error, OverflowError) as error:
                raise ConvlibError(f"The rule {self} is no regular expression: {error}.") from None

    @classmethod
    def parse(cls, value: Any) -> Self:
        if isinstance(value, str) and "=" in value:
            pattern, _, text = value.partition("=")
            items = [item.strip().replace("=", ":") for item in text.replace(",", "/").split("/")]
            pairs = [item.split(":", 1) for item in items if ":" in item]
            words = tuple(item for item in items if item and ":" not in item)
            return cls(pattern.strip(), words, tuple((key.strip(), setting.strip()) for key, setting in pairs))
        if isinstance(value, Mapping) and isinstance(value.get("pattern"), str):
            rest = {key: setting for key, setting in value.items() if key != "pattern" and setting is not False}
            words = tuple(key for key, setting in rest.items() if setting is True)
            return cls(value["pattern"], words, tuple((k, str(v)) for k, v in rest.items() if v is not True))
        raise ConvlibError(f"The rule {value!r} is neither PATTERN=SETTING nor a table with a `pattern`.")

    def __str__(self) -> str:
        return f"{self.pattern}=" + "/".join([*self.words, *(f"{key}:{value}" for key, value in self.settings)])

    def matches(self, names: Sequence[str]) -> bool:
        """A glob matches a run of whole dotted parts of any name. A regular expression is sought in the first."""
        if self.pattern.startswith(REGEX):
            return bool(re.search(self.pattern.removeprefix(REGEX), names[0]))
        return any(fnmatchcase(f".{name}.", f"*.{self.pattern}.*") for name in names)

    def read(self, keys: Iterable[str]) -> dict[str, str]:
        """The named settings, refusing any that is not among the target's keys."""
        keys = list(keys)
        for key, _ in self.settings:
            if key not in keys:
                raise unknown(f"setting in the rule for {self.pattern}:", key, keys)
        return dict(self.settings)


def assign(rules: Sequence[Rule], names: Mapping[str, Sequence[str]]) -> dict[str, Rule]:
    """The first rule that matches each weight under any of its names. A rule that decides nothing is an error."""
    chosen = {}
    for weight, aliases in names.items() if rules else ():
        if rule := next((rule for rule in rules if rule.matches(aliases)), None):
            chosen[weight] = rule
    for rule in rules:
        if rule not in chosen.values():
            if any(map(rule.matches, names.values())):
                raise ConvlibError(f"The rule {rule} matches only weights that earlier rules took. Put it before them.")
            example = f" Names look like {list(names)[len(names) // 2]}." if names else ""
            raise ConvlibError(f"The rule {rule} matches nothing that can be quantized.{example}")
    return chosen
