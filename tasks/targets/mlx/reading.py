"""A config on its way to one loader: the keys at each level, and what stands against converting it."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from convlib.model.config import TEXT_CONFIGS, Config, setting

Row = TypeVar("Row")


@dataclass
class Reading:
    config: dict[str, Any]
    """Changed in place as it is respelt."""
    loader: str
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """What the loader would compute otherwise than transformers, each as the rest of a sentence that starts with it."""

    @classmethod
    def of(cls, config: Config, loader: str) -> "Reading":
        return cls(deepcopy(dict(config)), loader)

    @property
    def architecture(self) -> str:
        return setting(self.config, "model_type", str)

    @property
    def text(self) -> dict[str, Any]:
        """The level that holds the language model's settings."""
        nested = (self.config[key] for key in TEXT_CONFIGS if isinstance(self.config.get(key), dict))
        return next(nested, self.config)

    def is_among(self, names: str) -> bool:
        """Whether the name of a row of quirks.py covers this model."""
        limited = f"{self.loader.removeprefix('mlx-')}:{self.architecture}"
        own = {self.architecture, limited, f"{limited}/{self.text.get('model_type')}"}
        return not own.isdisjoint(names.split())

    def rows(self, table: Mapping[str, Row]) -> list[Row]:
        return [row for names, row in table.items() if self.is_among(names)]

    def place(self, path: str) -> tuple[dict[str, Any], str]:
        """The level and key that a key of quirks.py stands for."""
        level, _, key = path.rpartition(".")
        if level == "vision":
            return setting(self.config, "vision_config", dict, {}), key
        if level == "rope":
            return setting(self.text, "rope_parameters", dict, {}), key
        return self.config if level == "top" else self.text, key

    def get(self, path: str) -> Any:
        level, key = self.place(path)
        return level.get(key)

    def state(self, key: str, value: Any, otherwise: Any = None) -> None:
        """Set a key of the language model, unless the loader takes that value anyway: `otherwise`, if it is absent."""
        if value is not None and self.text.get(key, otherwise) != value:
            self.text[key] = value
