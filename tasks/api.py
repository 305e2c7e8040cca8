"""Running the graph without a dodo.py, for Python and for the command line."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from doit.control import TaskControl
from doit.dependency import Dependency, SqliteDB
from doit.runner import MThreadRunner

from convlib.tasks.boundary import system_faults
from convlib.tasks.graph import Graph
from convlib.tasks.recipes import Recipe, Variant, given
from convlib.tasks.reporter import Reporter, Result, result_of
from convlib.tasks.run import Run


def convert(source: str | os.PathLike[str], target: str = "mlx", **keys: Any) -> list[Result]:
    """Build every variant, printing nothing. The keys are a recipe's. Raises ConvlibError on failure."""
    with system_faults():
        recipe = Recipe("", given({"source": source, "target": target, **keys}, Path.cwd()), Path.cwd())
        return build(dict.fromkeys(recipe.variants(), ()), io.StringIO())


def build(variants: Mapping[Variant, Sequence[str]], stream: TextIO) -> list[Result]:
    """Each variant comes with the tasks that make its inputs."""
    reporter = Reporter(stream, quiet_failures=True)
    run = reporter.run = Run(variants, writing=True)
    run.start()
    try:
        control = TaskControl(Graph(run).tasks())
        control.process([job.task_name for job in run.jobs])
        # Receipts are the state, so doit's own need not outlast the run.
        state = Dependency(SqliteDB, ":memory:")
        MThreadRunner(state, reporter, num_process=run.threads).run_all(control.task_dispatcher())
    finally:
        run.close()
    if run.failure:
        raise run.failure
    return [result_of(job) for job in run.jobs]
