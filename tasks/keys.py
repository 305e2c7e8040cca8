"""Reading keys. One declaration serves a recipe's values, a doit variable's text, a flag and a Python argument."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from convlib.engine.memory import DEFAULT_MEMORY
from convlib.errors import ConvlibError, unknown
from convlib.passes.quantize.rules import Rule
from convlib.sources.location import Location
from convlib.tasks.target import Size

Keys = TypeVar("Keys", bound=Struct)
MAX_JOBS = 1024


class Settings(Struct, frozen=True, kw_only=True):
    """The keys that the build itself reads. The target declares the rest."""

    source: Annotated[Location, Meta(description="a Hub id, a folder or one file")]
    revision: Annotated[str | None, Meta(description="commit, tag or branch of a Hub source")] = None
    target: Annotated[str, Meta(description="a target's name, or file.py:Name")] = "mlx"
    output: Annotated[Path | None, Meta(description="the folder to build; it may hold {variant}")] = None
    adapters: Annotated[tuple[Location, ...], Meta(description="LoRA adapters to merge, in order")] = ()
    wait: Annotated[bool, Meta(description="wait for shards that are still arriving")] = False
    stream: Annotated[bool, Meta(description="keep no copy of a Hub source")] = False
    memory: Annotated[Size, Meta(description="cap on resident memory; 512M unless set")] = Size(DEFAULT_MEMORY)
    jobs: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_JOBS)] | None, Meta(description="threads; one a core unless set")
    ] = None
    scheduler: Annotated[str | None, Meta(description="a Dask scheduler, such as tcp://host:8786")] = None
    force: Annotated[bool, Meta(description="replace another model, or files that convlib did not write")] = False
    check_disk: Annotated[bool, Meta(description="refuse a build that the free disk cannot hold")] = True
    accept_adapter_loss: Annotated[
        bool, Meta(description="publish even if rounding leaves under half of an adapter's change")
    ] = False


class Given(Struct, frozen=True):
    """A value as the user wrote it."""

    value: Any
    base: Path
    """Where its relative paths start."""


class Key(Struct, frozen=True):
    name: str
    kind: Any
    """The type of one value, with any constraints."""
    many: bool
    default: Any
    description: str

    @property
    def plain_kind(self) -> Any:
        return get_args(self.kind)[0] if get_origin(self.kind) is Annotated else self.kind

    def read(self, given: Given) -> Any:
        try:
            if not self.many:
                return self._read_one(given.value, given.base)
            values = given.value if isinstance(given.value, list | tuple) else [given.value]
            return tuple(
                self._read_one(item, given.base) for value in values for item in self._split(value, given.base)
            )
        except (ValueError, TypeError, OverflowError, OSError) as error:
            raise ConvlibError(f"{self.name} cannot be {given.value!r}: {error}.") from None

    def _split(self, value: Any, base: Path) -> list[Any]:
        if not isinstance(value, str) or (self.plain_kind in (Path, Location) and os.path.exists(base / value)):
            return [value]
        if re.fullmatch(r"""\[\s*(["'{].*)?\]""", value):
            return list(tomllib.loads(f"items = {value}")["items"])
        # A rule has commas and brackets of its own.
        items = value.split(";") if self.plain_kind is Rule else re.sub(r"^\[(.*)\]$", r"\1", value).split(",")
        return [item.strip() for item in items if item.strip()]

    def _read_one(self, value: Any, base: Path) -> Any:
        kind = self.plain_kind
        if get_origin(kind) is Literal:
            choices = {str(choice).lower(): choice for choice in get_args(kind)}
            if str(value).lower() not in choices:
                raise unknown(self.name, str(value), map(str, get_args(kind)))
            return choices[str(value).lower()]
        if kind is Size:
            return _size(value)
        if kind in (Path, Location) and not isinstance(value, Location):
            return _path_or_location(kind, os.fspath(value), base)
        if isinstance(kind, type) and hasattr(kind, "parse"):
            return value if isinstance(value, kind) else kind.parse(value)
        return msgspec.convert(value, self.kind, strict=False)


def _size(value: Any) -> Size:
    import humanfriendly

    try:
        size = value if type(value) in (int, Size) else humanfriendly.parse_size(str(value), binary=True)
    except humanfriendly.InvalidSize:
        size = 0
    if size <= 0:
        raise ValueError("expected a size such as 512M or 2G")
    return Size(size)


def _path_or_location(kind: type, text: str, base: Path) -> Path | Location:
    if not text or "\0" in text:
        raise ValueError("expected a path")
    return Location.parse(text, base) if kind is Location else Path(os.path.abspath(base / os.path.expanduser(text)))


@cache
def declared(keys: type[Struct]) -> dict[str, Key]:
    return {field.name: _key(field) for field in msgspec.structs.fields(keys)}


def _key(field: Any) -> Key:
    kind, description, many, limits = field.type, "", False, []
    while True:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            description = description or arguments[1].description or ""
            kind, limits = arguments[0], list(arguments[1:])
        elif origin in (Union, UnionType) and NoneType in arguments and len(arguments) == 2:
            kind = next(argument for argument in arguments if argument is not NoneType)
        elif origin is tuple:
            kind, many, limits = arguments[0], True, []
        else:
            return Key(field.name, Annotated[(kind, *limits)] if limits else kind, many, field.default, description)


def read_keys(keys: type[Keys], given: Mapping[str, Given]) -> Keys:
    """The struct's keys among those given. None, or empty text, asks for the default."""
    known = declared(keys)
    values = {name: known[name].read(item) for name, item in given.items() if name in known and not _unset(item.value)}
    for field in msgspec.structs.fields(keys):
        if field.required and field.name not in values:
            raise ConvlibError(f"The key `{field.name}` is missing. Set it to {known[field.name].description}.")
    return keys(**values)


def _unset(value: Any) -> bool:
    return value is None or value == ""


def written_keys(options: Any, write_path: Callable[[Path], str]) -> dict[str, Any]:
    """The keys that are not at their defaults, as values that `read_keys` takes back."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if isinstance(value, Path) or (isinstance(value, Location) and value.path):
            return write_path(value if isinstance(value, Path) else Path(str(value)))
        if dataclasses.is_dataclass(value) or hasattr(value, "parse"):
            return str(value)
        return int(value) if isinstance(value, Size) else msgspec.to_builtins(value)

    fields = msgspec.structs.fields(options) if isinstance(options, Struct) else ()
    return {field.name: plain(value) for field in fields if (value := getattr(options, field.name)) != field.default}
