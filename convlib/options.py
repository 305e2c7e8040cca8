"""The keys that every target has. Targets and the quantizing passes add their own in subclasses."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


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
