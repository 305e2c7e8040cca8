"""The doit tasks of a run: `convert:NAME:FILE[:PIECE]` for each piece, and `convert:NAME`, which publishes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidCommand, TaskFailed
from doit.task import Task

from convlib.engine import folder
from convlib.errors import Cancelled, ConvlibError, some
from convlib.tasks.boundary import one_line, system_faults
from convlib.tasks.recipes import Variant
from convlib.tasks.run import Job, Run


@dataclass(frozen=True)
class Fresh:
    """An `uptodate` check. `doit info` prints it, so its text is the reason."""

    reason: Callable[[], str]

    def __call__(self) -> bool:
        return not str(self)

    def __str__(self) -> str:
        try:
            with system_faults():
                return self.reason()
        except ConvlibError as error:
            # The action meets the same fault, and reports it.
            return one_line(error)


class BuildTask(Task):
    """A task whose state is the receipts in its output folders."""

    def __init__(
        self, name: str, work: Any, folders: Sequence[Path] = (), file: str | None = None, **rest: Any
    ) -> None:
        self.folders, self.file = folders, file
        # doit's capture leaves sys.stdout replaced when tasks run on threads.
        super().__init__(name, [work] if work else None, io={"capture": False}, **rest)

    def forget(self) -> None:
        for output in self.folders:
            with as_doit_error():
                folder.forget(output, self.file)

    def clean(self, outstream: Any, dryrun: bool) -> None:
        for output in filter(Path.is_dir, self.folders):
            outstream.write(f"{self.name} - removing what convlib wrote in {output / (self.file or '')}\n")
            with as_doit_error():
                outstream.writelines(f"{note}\n" for note in (() if dryrun else folder.clean(output, self.file)))


@contextmanager
def as_doit_error() -> Iterator[None]:
    """doit prints this one exception as a line, and the others with a traceback."""
    try:
        with system_faults():
            yield
    except ConvlibError as error:
        raise InvalidCommand(one_line(error)) from None


def action(run: Run | None, work: Callable[[], object]) -> Callable[[], TaskFailed | None]:
    """The first fault stops the other tasks, and is the only one reported."""

    def guarded() -> TaskFailed | None:
        try:
            with system_faults():
                work()
        except Cancelled:
            return TaskFailed("stopped", report=False)
        except Exception as error:
            first = not run or not run.failure
            if run and first:
                run.failure = error
                run.stop()
            if not isinstance(error, ConvlibError):
                raise
            return TaskFailed(one_line(error), report=first)
        return None

    return guarded


def describe(variant: Variant) -> str:
    return f"{variant.settings.source} to {variant.target_name}"


def unplanned_task(variant: Variant) -> BuildTask:
    """For `list`, `clean` and `forget`, which must work without the source."""
    return BuildTask(f"convert:{variant.name}", None, [variant.folder], doc=describe(variant))


def recipe_task(name: str, members: Sequence[Task], folders: Sequence[Path]) -> BuildTask:
    """Stands for a recipe's variants, and is up to date when they all are."""

    def reason() -> str:
        stale = [task.name for task in members if not (task.uptodate and all(check() for check, *_ in task.uptodate))]
        return f"{some(stale)} must run" if stale else ""

    names = [task.name for task in members]
    return BuildTask(name, None, folders, task_dep=names, doc=some(names), uptodate=[Fresh(reason)])


def job_tasks(run: Run, job: Job) -> Iterator[BuildTask]:
    output, final = job.output, f"convert:{job.variant.name}"
    folders = [output.folder]
    parts = [
        BuildTask(
            f"{final}:{_task_safe(piece.name)}",
            action(run, partial(run.build, piece)),
            folders,
            piece.file.artifact.path,
            doc=f"{sum(segment.tensor.nbytes for segment in piece.segments):,} bytes",
            # doit allows a file only one task.
            targets=[] if piece.label else [output.folder / piece.file.artifact.path],
            uptodate=[Fresh(partial(getattr, piece, "reason"))],
            subtask_of=final,
        )
        for piece in output.pieces
    ]
    yield from parts
    yield BuildTask(
        final,
        action(run, partial(run.finish, job)),
        folders,
        doc=describe(job.variant),
        task_dep=[task.name for task in parts],
        targets=[output.folder / path for path in output.closing_paths],
        uptodate=[Fresh(partial(_why_stale, job))],
        has_subtask=True,
    )


def _why_stale(job: Job) -> str:
    reasons = [f"{file.artifact.path}: {file.reason(file.segments) or 'it is staged'}" for file in job.output.stale]
    return "\n    - ".join(reasons) if reasons and not job.output.published else job.output.reason()


def _task_safe(name: str) -> str:
    # doit reads = as a variable and * as a wildcard.
    return name.replace("%", "%25").replace("=", "%3D").replace("*", "%2A")
