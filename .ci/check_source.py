"""mypy and import-linter, on the source laid out as it is installed: neither follows tasks/ to convlib.tasks."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

root, programs = Path(__file__).resolve().parents[1], Path(sys.executable).parent
with tempfile.TemporaryDirectory() as folder:
    for source, place in (("convlib", "convlib"), ("tasks", "convlib/tasks"), ("benchmarks", "benchmarks")):
        shutil.copytree(root / source, Path(folder, place), ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(root / "pyproject.toml", folder)
    mypy = [programs / "mypy", "--cache-dir", root / ".mypy_cache", "convlib", "benchmarks"]
    environment = os.environ | {"PYTHONPATH": folder}
    statuses = [subprocess.call(each, cwd=folder, env=environment) for each in (mypy, [programs / "lint-imports"])]
sys.exit(max(statuses))
