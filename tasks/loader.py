"""The doit loader: a dodo.py's own tasks, and those of the recipes.toml beside it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from doit.cmd_base import DodoTaskLoader
from doit.task import Task

from convlib.tasks import boundary


class RecipeLoader(DodoTaskLoader):
    def setup(self, opt_values: Any) -> None:
        boundary.collect_rarely()
        boundary.outlast_the_reader()
        from convlib.tasks.doit_selection import Selection

        # doit moves to dodo.py's folder. Paths on the command line start where the user is.
        self._selection = Selection(opt_values, typed_in=Path.cwd())
        super().setup(opt_values)

    def load_doit_config(self) -> dict[str, Any]:
        # Two runs at once can share sqlite3, and doit's default backend they cannot.
        ours = {"backend": "sqlite3", "dep_file": ".doit.db", "par_type": "thread"}
        return ours | {"reporter": self._selection.reporter} | super().load_doit_config()

    def load_tasks(self, cmd: Any, pos_args: Sequence[str]) -> list[Task]:
        cmd.outstream = sys.stdout
        own = super().load_tasks(cmd, pos_args)
        return [*own, *self._selection.tasks(cmd, own)]
