"""Running builds as users do, and looking at what they leave."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from convlib.engine.local import LocalExecutor
from convlib.tensor.stored import Stored

ROOT = Path(__file__).parents[2]
DOIT_SETTINGS = """
[tool.doit]
loader = "convlib"

[tool.doit.plugins.loader]
convlib = "convlib.tasks.loader:RecipeLoader"
"""


def command(program, *arguments):
    return [str(Path(sys.executable).with_name(program)), *map(str, arguments)]


def run(program, *arguments, cwd=None, status=0, **environment):
    """`status=None` stands for any failure, which must be one line without a traceback."""
    done = subprocess.run(
        command(program, *arguments), cwd=cwd, capture_output=True, text=True, env=os.environ | environment
    )
    if status is None:
        assert done.returncode and len(done.stderr.splitlines()) == 1, done.stdout + done.stderr
    else:
        assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def make_project(folder, recipes, dodo=""):
    (folder / "pyproject.toml").write_text(DOIT_SETTINGS)
    (folder / "dodo.py").write_text(dodo)
    (folder / "recipes.toml").write_text(recipes)
    return folder


def visible(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path for name, path in paths.items() if not name.startswith(".convlib/")}


def contents(folder):
    """The bytes of each published file."""
    return {name: path.read_bytes() for name, path in visible(folder).items()}


def stamps(folder):
    """What moves when a file is written again."""
    return {name: (path.stat().st_ino, path.stat().st_mtime_ns) for name, path in visible(folder).items()}


def rewritten(folder, before):
    return sorted(name for name, stamp in stamps(folder).items() if before.get(name) != stamp)


def flip_bit(path, offset=-1):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


@contextlib.contextmanager
def computed():
    """Collects the names of the tensors that builds in this process compute, rather than copy or keep."""
    names, original = [], LocalExecutor.run

    def spy(self, segments, advance):
        names.extend(segment.name for segment in segments if segment.name and not _is_copy(segment.tensor))
        return original(self, segments, advance)

    with mock.patch.object(LocalExecutor, "run", spy):
        yield names


def _is_copy(tensor):
    """Finished bytes are copied as a stored tensor with no name."""
    return isinstance(tensor, Stored) and not tensor.name
