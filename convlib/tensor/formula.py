"""What decides the value of a Tensor or a Step: every field, and the tensors anywhere among them."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from pathlib import PurePath
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from convlib.errors import ConvlibError

UNTRACKED = {"convlib.tracked": False}
"""The metadata of a field that has no bearing on the value."""

T = TypeVar("T")

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice})


class Node:
    """A frozen dataclass whose repr stands for its value in the formulas of others."""

    # A plan may hold a million nodes, so what they remember takes no dictionary.
    __slots__ = ("__weakref__", "_formula", "_inputs", "_leaves", "_tile_elements")


def remembered_property(compute: Callable[[Any], T]) -> T:
    """As functools.cached_property, in one of Node's slots."""
    slot = vars(Node)[f"_{compute.__name__}"]

    def get(node: Node) -> T:
        try:
            return slot.__get__(node)
        except AttributeError:
            value = compute(node)
            slot.__set__(node, value)
            return value

    return cast(T, property(get, doc=compute.__doc__))


def formula_of(node: Any) -> str:
    values = [_spelt(getattr(node, name), node) for name in tracked_fields(node.__class__)]
    return sys.intern(xxh3_64_hexdigest(repr((type(node).__name__, node.version, values)).encode()))


def inputs_of(value: Any) -> list[Any]:
    """The nodes in a dataclass or a container, however they nest, in the order that its formula has them."""
    found = []
    for member in _members(value):
        if isinstance(member, Node):
            found.append(member)
        elif type(member) not in _PLAIN:
            found += inputs_of(member)
    return found


@cache
def tracked_fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.metadata != UNTRACKED)


def _members(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, name) for name in tracked_fields(type(value))]  # type: ignore[arg-type]
    return ()


def _spelt(value: Any, owner: Any) -> Any:
    """A stand-in whose repr tells the value from every other, and is the same in every process."""
    if type(value) in _PLAIN or isinstance(value, Node | Enum | PurePath | np.generic | np.dtype | int | str):
        return value
    if isinstance(value, tuple):
        return tuple([_spelt(member, owner) for member in value])
    if isinstance(value, list):
        return [_spelt(member, owner) for member in value]
    if isinstance(value, Mapping):
        return {key: _spelt(member, owner) for key, member in value.items()}
    if isinstance(value, set | frozenset) and all(type(member) in _PLAIN for member in value):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # An array's repr leaves out most of it.
        return value.dtype, value.shape, xxh3_64_hexdigest(value.tobytes())
    if getattr(type(value), "has_exact_repr", False):
        return value
    if isinstance(value, msgspec.Struct) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        return type(value).__name__, [_spelt(member, owner) for member in _members(value)]
    raise ConvlibError(
        f"{type(owner).__name__} has a field that holds a {type(value).__name__}, so convlib cannot tell when it "
        "changes. Use numbers, text, arrays, tensors, or containers and dataclasses of those."
    )
