"""Running the graph without a dodo.py, for Python and for the command line."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from doit.control import TaskControl
from doit.dependency import Dependency, SqliteDB
from doit.runner import MThreadRunner

from convlib.tasks.boundary import system_faults
from convlib.tasks.graph import job_tasks
from convlib.tasks.recipes import Recipe, Variant, given
from convlib.tasks.reporter import Reporter, Result, result_of
from convlib.tasks.run import Run


def convert(source: str | os.PathLike[str], target: str = "mlx", **keys: Any) -> list[Result]:
    """Build every variant, printing nothing. The keys are a recipe's. Raises ConvlibError on failure."""
    with system_faults():
        recipe = Recipe("", given({"source": source, "target": target, **keys}, Path.cwd()), Path.cwd())
        return build(recipe.variants(), io.StringIO())


def build(variants: Sequence[Variant], stream: TextIO) -> list[Result]:
    reporter = Reporter(stream, quiet_failures=True)
    run = reporter.run = Run(variants, writing=True)
    try:
        control = TaskControl([task for job in run.jobs for task in job_tasks(run, job)])
        control.process(None)
        # Receipts are the state, so doit's own need not outlast the run.
        state = Dependency(SqliteDB, ":memory:")
        MThreadRunner(state, reporter, num_process=run.threads).run_all(control.task_dispatcher())
    finally:
        run.close()
    if run.failure:
        raise run.failure
    return [result_of(job) for job in run.jobs]
