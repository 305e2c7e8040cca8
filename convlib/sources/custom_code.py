"""The Python files that a model's settings name, and what those need in turn. They are read as text and never run."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from convlib.sources import kinds
from convlib.sources.checking import checked, is_expected
from convlib.sources.kinds import FileKind
from convlib.sources.listing import Listing, is_hidden, stays_inside

RELATIVE_IMPORT = r"(?m)^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]+(\([^()]*\)|.*)"
QUOTED_FILE = r"""(?a)["']([\w.-]{1,200}\.(?:json|txt|model|tiktoken|ttf|npy|npz|pt|pth|bin))["']"""
# Modelling files often end in a script that trains or tests the model.
DATA_SET = r"(?i)train|eval|valid|test|data|prompt|log"


def named_code(settings: Iterable[Any]) -> Iterator[str]:
    """The files that `auto_map` and `custom_pipelines` name for transformers, and `model_file` for mlx-lm."""
    pending = list(settings)
    while pending:
        level = pending.pop()
        if not isinstance(level, Mapping):
            continue
        pending += level.values()
        if isinstance(level.get("model_file"), str):
            yield level["model_file"]
        classes = level.get("auto_map")
        for entry in [level.get("impl"), *(classes.values() if isinstance(classes, Mapping) else [classes])]:
            # A tokenizer has a slow and a fast class.
            names = entry if isinstance(entry, list) else [entry]
            yield from (file_of_class(name) for name in names if isinstance(name, str))


def file_of_class(name: str) -> str:
    """`modeling_x.py` for `modeling_x.Model`, and for `owner/name--modeling_x.Model`."""
    return name.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py"


def code_files(listing: Listing, roots: Iterable[str]) -> dict[str, FileKind]:
    """Those of the roots that are there, all that they import, and the vocabularies and the like that they name."""
    found: dict[str, FileKind] = {}
    pending = list(roots)
    while pending:
        path = posixpath.normpath(pending.pop())
        if path in found or not path.endswith(".py") or not stays_inside(path) or is_hidden(path):
            continue
        if is_expected(listing, path):
            found[path] = kinds.CODE
            text = checked(listing, path, kinds.CODE).read().decode(errors="replace")
            pending += _imported(posixpath.dirname(path), text)
            found |= {name: kinds.DATA for name in re.findall(QUOTED_FILE, text) if _is_asset(listing, name)}
    return found


def _imported(folder: str, text: str) -> Iterator[str]:
    """Every file that a relative import could mean."""
    for dots, module, names in re.findall(RELATIVE_IMPORT, text):
        base = posixpath.join(folder, *[".."] * (len(dots) - 1), module.replace(".", "/"))
        members = (posixpath.join(base, name) for name in re.findall(r"\w+", names.partition("#")[0]))
        for target in (base, *members) if module else members:
            yield from (f"{target}.py", f"{target}/__init__.py")


def _is_asset(listing: Listing, name: str) -> bool:
    spoken_for = name in (kinds.CONFIG, kinds.ADAPTER_CONFIG) or ".index." in name or kinds.is_irrelevant(name)
    private = kinds.is_private(name) or re.search(DATA_SET, name) or is_hidden(name)
    return not spoken_for and not private and listing.find(name) is not None
