"""The build graph: recipes, plugins, doit tasks and the command line."""

from typing import Any

__all__ = ["convert"]


def __getattr__(name: str) -> Any:
    # Late, so that a plugin or a planning process can import its own corner without doit.
    if name != "convert":
        raise AttributeError(f"module 'convlib.tasks' has no attribute {name!r}")
    from convlib.tasks.api import convert

    return convert
