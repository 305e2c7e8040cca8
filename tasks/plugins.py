"""Finding a target: by its entry point, or in the file that a recipe names."""

import os
import sys
from functools import cache
from importlib import util
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from convlib.errors import ConvlibError, unknown
from convlib.tasks.target import Target

GROUP = "convlib.targets"


@cache
def installed() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=GROUP)}


def find_target(name: str, base: Path) -> tuple[str, Target]:
    """The target, and what outputs call it."""
    file, _, attribute = name.rpartition(":")
    if file.endswith(".py"):
        path = Path(os.path.abspath(base / os.path.expanduser(file)))
        name, found = f"{path.name}:{attribute}", getattr(_import_file(path), attribute, None)
    elif name.lower() in installed() or name in installed():
        name = name if name in installed() else name.lower()
        found = installed()[name].load()
    else:
        raise unknown("target", name, sorted(installed()))
    if not (isinstance(found, type) and issubclass(found, Target)):
        raise ConvlibError(f"{name} is not a subclass of convlib.tasks.target.Target.")
    return name, found()


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise ConvlibError(f"The target's file {path} does not exist.")
    source = path.read_bytes()
    name = f"convlib_plugin_{xxh3_64_hexdigest(source)}"
    if name not in sys.modules:
        module = util.module_from_spec(util.spec_from_loader(name, None))  # type: ignore[arg-type]
        module.__file__ = str(path)
        # Dataclasses and pickle look a class's module up by name.
        sys.modules[name] = module
        try:
            # Not through the import system, whose bytecode cache can miss an edit within the same second.
            exec(compile(source, path, "exec"), vars(module))
        except Exception as error:
            del sys.modules[name]
            raise ConvlibError(f"The target's file {path} failed to load: {type(error).__name__}: {error}") from error
    return sys.modules[name]
