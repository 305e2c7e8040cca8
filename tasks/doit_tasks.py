"""doit's Task, with receipts for its state and one line for each fault."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from doit.exceptions import InvalidCommand, TaskFailed
from doit.task import Task
from msgspec import Struct

from convlib.engine import folder
from convlib.errors import Cancelled, ConvlibError, some
from convlib.steps import Step
from convlib.tasks.boundary import one_line, system_faults
from convlib.tasks.ownership import discard_results
from convlib.tasks.recipes import Variant


class Fresh(Struct, frozen=True):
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
                folder.forget(output, lambda path, _: self.file in (None, path))
                if not self.file:
                    discard_results(output)

    def clean(self, outstream: Any, dryrun: bool) -> None:
        for output in filter(Path.is_dir, self.folders):
            outstream.write(f"{self.name} - removing what convlib wrote in {one_line(output / (self.file or ''))}\n")
            if dryrun:
                continue
            with as_doit_error():
                if not self.file:
                    discard_results(output)
                outstream.writelines(f"{one_line(note)}\n" for note in folder.clean(output, self.file))


class StepTask(BuildTask):
    def __init__(self, name: str, work: Any, step: Step, **rest: Any) -> None:
        self.step = step
        super().__init__(name, work, **rest)

    def forget(self) -> None:
        self.step.forget()

    def clean(self, outstream: Any, dryrun: bool) -> None:
        if self.step.has_result:
            outstream.write(f"{self.name} - removing its result from the cache\n")
            if not dryrun:
                self.step.forget()


@contextmanager
def as_doit_error() -> Iterator[None]:
    """doit prints this one exception as a line, and the others with a traceback."""
    try:
        with system_faults():
            yield
    except ConvlibError as error:
        raise InvalidCommand(one_line(error)) from None


def action(
    work: Callable[[], object], is_first_fault: Callable[[Exception], bool] = bool
) -> Callable[[], TaskFailed | None]:
    def guarded() -> TaskFailed | None:
        try:
            with system_faults():
                work()
        except Cancelled:
            return TaskFailed("stopped", report=False)
        except Exception as error:
            report = is_first_fault(error)
            if not isinstance(error, ConvlibError):
                raise
            return TaskFailed(one_line(error), report=report)
        return None

    return guarded


def describe(variant: Variant) -> str:
    return one_line(f"{variant.settings.source} to {variant.target_name}")


def unplanned_task(variant: Variant) -> BuildTask:
    """For `list`, `clean` and `forget`, which must work without the source."""
    return BuildTask(f"convert:{variant.name}", None, [variant.folder], doc=describe(variant))


def recipe_task(name: str, members: Sequence[Task], folders: Sequence[Path]) -> BuildTask:
    """Stands for a recipe's variants, and is up to date when they all are."""

    def is_fresh(task: Task) -> bool:
        return bool(task.uptodate) and all(check() for check, *_ in task.uptodate)

    def reason() -> str:
        stale = [task.name for task in members if not is_fresh(task)]
        return f"{some(stale)} must run" if stale else ""

    names = [task.name for task in members]
    return BuildTask(name, None, folders, task_dep=names, doc=some(names), uptodate=[Fresh(reason)])
