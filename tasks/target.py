"""What a target plugin implements: its keys, and a pure function from a Model to a Plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from convlib.artifact import Plan
from convlib.model import Model


class Size(int):
    """A count of bytes, typed as `2G`, `2GB`, `2 GiB` or a number. Every unit is a power of 1024."""


class Options(Struct, frozen=True, kw_only=True):
    """The keys of every target. Each field of a subclass is a recipe key, a doit variable and a flag.

    A tuple takes a single value too, and values separated by commas. A Literal ignores case. A `Path` or a
    `Location` is relative to the recipe. A class with a `parse(value)` classmethod reads its own text or table.
    Raise ConvlibError in `__post_init__` to refuse a combination.
    """

    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None, Meta(description="type of the weights left unquantized")
    ] = None
    shard_size: Annotated[Size | None, Meta(description="largest file of weights, such as 2G")] = None


class Target(ABC):
    """Found through the entry-point group `convlib.targets`, or named in a recipe as `file.py:Name`."""

    options: ClassVar[type[Options]] = Options

    def variants(self, options: Any) -> Mapping[str, Any]:
        """The options of each output folder, by variant name such as `4bit`. A sole variant may be unnamed."""
        return {"": options}

    @abstractmethod
    def plan(self, model: Model, options: Any) -> Plan:
        """The files of one variant. It computes no output and writes nothing.

        Quantized weights arrive decoded and adapters merged, both lazily. Variants are given the same Model.
        """
