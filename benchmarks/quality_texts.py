"""Three texts with nothing in common, from Python's own installation: to calibrate, to tune, and to test."""

import ast
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

LIBRARY = Path(sysconfig.get_path("stdlib"))


def calibration() -> str:
    """The start of each topic of the language reference."""
    return "\n\n".join(dict.fromkeys(text[:700] for _, text in sorted(topics.items())))


def tuning() -> dict[str, str]:
    """What the search's settings and the rule for tied embeddings were chosen on."""
    return {"prose": _introductions("heapq", "cmd", "fileinput", "random"), "code": _source("bisect") + _source("glob")}


def testing() -> dict[str, str]:
    return {
        "licence": (LIBRARY / "LICENSE.txt").read_text(encoding="utf-8"),
        "prose": _introductions(
            "sched", "timeit", "mailbox", "smtplib", "optparse", "tempfile", "queue", "wave", "pdb"
        ),
        "code": _source("shlex"),
    }


def _source(module: str) -> str:
    return (LIBRARY / f"{module}.py").read_text(encoding="utf-8")


def _introductions(*modules: str) -> str:
    return "\n\n".join(ast.get_docstring(ast.parse(_source(module))) or "" for module in modules)
