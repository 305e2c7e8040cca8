"""What a run shows: a bar on a terminal, plain lines in a log, and a closing summary."""

import shlex
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from doit.reporter import ConsoleReporter
from doit.task import Task

from convlib.engine.output import Changes
from convlib.tasks import boundary
from convlib.tasks.doit_tasks import BuildTask, StepTask
from convlib.tasks.job import Job
from convlib.tasks.run import Run


@dataclass(frozen=True)
class Result:
    """What became of one variant. Files are named relative to `output`."""

    output: Path
    built: list[str]
    reused: list[str]
    notes: list[str]
    usage: str
    """The command that runs the model, if there is one."""
    replaced: list[str]
    """The files of weights, and any that `force` let go, that gave way to new ones of the same name."""
    removed: list[str]


def result_of(job: Job) -> Result:
    output = job.output
    assert output
    changes = output.changes or Changes()
    reused = [path for path in output.paths if path not in changes.built]
    usage = output.plan.usage.replace("{output}", shlex.quote(shown(output.folder)))
    return Result(output.folder, changes.built, reused, job.notes(), usage, changes.replaced, changes.removed)


def shown(path: Path) -> str:
    inside = path.is_relative_to(Path.cwd()) and not path.relative_to(Path.cwd()).as_posix().startswith("-")
    return str(path.relative_to(Path.cwd()) if inside else path)


def amount(size: float) -> str:
    unit = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**unit:.1f} {'KMGT'[unit - 1]}iB" if unit else f"{size:.0f} B"


def labelled(note: str) -> str:
    return f"  {note}" if note.startswith("Warning:") else f"  Note: {note}"


def files(count: int) -> str:
    return f"{count} file{'s' * (count != 1)}"


class Reporter(ConsoleReporter):
    """doit makes it before the tasks are loaded, so the run is attached later. Other tasks are reported as usual."""

    def __init__(self, stream: TextIO, *, quiet_failures: bool = False) -> None:
        super().__init__(stream, {})
        self._quiet_failures = quiet_failures
        self.run: Run | None = None
        self._started = time.monotonic()
        self._bar: Any = None

    def initialize(self, tasks: Any, selected_tasks: Any) -> None:
        if self.run and self.outstream.isatty() and not all(job.is_finished for job in self.run.jobs):
            self._start_bar(self.run)

    def _start_bar(self, run: Run) -> None:
        from rich import console, progress

        columns = (progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
        terminal = console.Console(file=self.outstream)
        self._bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=terminal, transient=True)
        row = self._bar.add_task("", total=run.bytes_to_build or None)
        run.advance = lambda size: self._bar.update(row, advance=size, total=run.bytes_to_build)
        boundary.before_exit.append(lambda: print("\x1b[?25h", file=sys.__stderr__))
        self._bar.start()

    def execute_task(self, task: Task) -> None:
        if not isinstance(task, BuildTask):
            super().execute_task(task)

    def skip_uptodate(self, task: Task) -> None:
        if not isinstance(task, BuildTask):
            super().skip_uptodate(task)

    def add_success(self, task: Task) -> None:
        if self._bar or not isinstance(task, BuildTask):
            return
        if task.file:
            self._say(f"done {task.name} ({task.doc})")
        elif isinstance(task, StepTask):
            self._say(f"done {task.name}")

    def add_failure(self, task: Task, fail: Any) -> None:
        if self._quiet_failures:
            return
        if isinstance(task, BuildTask) and not fail.traceback:
            if fail.report and fail.get_name() == "TaskFailed":
                self.runtime_errors.append(fail.message)
        else:
            super().add_failure(task, fail)

    def complete_run(self) -> None:
        if self._bar:
            self._bar.stop()
        if self.run:
            self.run.close()
            for job in self.run.jobs:
                self._summarize(job)
        for message in self.runtime_errors:
            print(f"ERROR: {message}", file=sys.stderr)

    def _summarize(self, job: Job) -> None:
        if not job.output or not job.is_finished:
            return
        result, took = result_of(job), time.monotonic() - self._started
        size = amount(sum(file.size for file in job.output.files))
        if result.built:
            counts = f"built {files(len(result.built))}, reused {len(result.reused)}"
            self._say(f"{shown(result.output)}: {counts}; {size} in all, {took:.1f} s")
        else:
            self._say(f"{shown(result.output)}: up to date; reused {files(len(result.reused))}, {size}")
        left = sorted(job.output.siblings)
        for title, paths in (("Replaced", result.replaced), ("Removed", result.removed), ("Also in the folder", left)):
            if paths:
                self._say(f"  {title}: {', '.join(paths)}")
        for note in result.notes:
            self._say(labelled(note))
        if result.usage:
            self._say(f"  Run it: {result.usage}")

    def _say(self, line: str) -> None:
        print(boundary.one_line(line), file=self.outstream, flush=True)
