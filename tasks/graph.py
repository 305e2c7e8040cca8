"""The doit tasks of a run. A task depends on the producers of what it reads.

`convert:NAME:FILE[:PIECE]` stages a piece, `convert:NAME:STEP` runs a Step, and `convert:NAME` publishes.
A variant that cannot be planned yet is one of doit's delayed tasks, which makes its real tasks when it is reached.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any

from doit.task import DelayedLoader

from convlib.engine.output import Output
from convlib.engine.pieces import Piece
from convlib.engine.staleness import OutputFile
from convlib.errors import Cancelled, ConvlibError
from convlib.steps import Step
from convlib.steps.base import producers
from convlib.tasks.boundary import system_faults
from convlib.tasks.doit_tasks import BuildTask, Fresh, StepTask, action, describe
from convlib.tasks.job import Job
from convlib.tasks.run import Run, log


class Graph:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._names: set[str] = set()
        self._step_tasks: dict[Step, str] = {}
        self._last_in_queue: dict[str, str] = {}

    def tasks(self) -> list[BuildTask]:
        return [task for job in self._run.jobs for task in self._job_tasks(job)]

    def _job_tasks(self, job: Job) -> Iterator[BuildTask]:
        output = job.output or job.guess
        needed = job.steps(needed=True)
        parts = list(self._tasks_of_steps(job, needed, is_needed=True))
        # Reports show the Steps that are done too.
        parts += () if self._run.writing else self._tasks_of_steps(job, job.steps(needed=False), is_needed=False)
        if output and (job.output or not self._run.writing):
            for file in output.files:
                parts += self._file_tasks(job, output, file)
        elif output:
            parts += [self._early_task(job, piece) for piece in output.pieces if piece in job.early]
        yield from parts

        # Steps with no piece to wait for them come first, so that a refusal is early.
        before = dict.fromkeys([*job.makers, *self._names_of(needed), *(task.name for task in parts)])
        yield BuildTask(
            job.task_name,
            self._action(partial(self._publish, job)),
            [job.variant.folder],
            doc=describe(job.variant),
            task_dep=list(before),
            targets=[job.output.folder / path for path in job.output.closing_paths] if job.output else [],
            uptodate=[Fresh(partial(_why_stale, job))],
            has_subtask=True,
            loader=DelayedLoader(partial(self._go_on, job)) if self._run.writing and not job.output else None,
        )

    def _go_on(self, job: Job) -> Iterator[BuildTask]:
        """doit calls this when all that the job waited for is done."""
        run = self._run
        try:
            if not run.failure:
                run.finished.update(job.makers)
                with system_faults():
                    run.plan_what_is_ready()
                yield from list(self._job_tasks(job))
                return
            fault: Exception = Cancelled()
        except Exception as error:
            fault = error

        def fail() -> None:
            raise fault

        yield BuildTask(job.task_name, self._action(fail))

    def _tasks_of_steps(self, job: Job, steps: Iterable[Step], *, is_needed: bool) -> Iterator[BuildTask]:
        """A Step that several variants read is one task, named after the first."""
        for step in steps:
            if step in self._step_tasks:
                continue
            name = self._step_tasks[step] = self._new_name(job, step.name)
            before = self._names_of(step.needs)
            if step.queue and is_needed:
                before += [self._last_in_queue[step.queue]] if step.queue in self._last_in_queue else []
                self._last_in_queue[step.queue] = name
            yield StepTask(
                name,
                self._action(partial(self._run_step, job, step)),
                step,
                doc="a step",
                task_dep=before,
                uptodate=[Fresh(step.reason if is_needed else str)],
                subtask_of=job.task_name,
            )

    def _file_tasks(self, job: Job, output: Output, file: OutputFile) -> list[BuildTask]:
        tasks = [
            self._piece_task(
                job,
                piece,
                self._new_name(job, piece.name),
                partial(self._build, piece),
                # doit allows a file only one task.
                targets=[] if piece.label else [output.folder / file.path],
                uptodate=[Fresh(partial(getattr, piece, "reason"))],
            )
            for piece in output.pieces_by_file[file]
        ]
        if file.artifact.sha256:
            digest = BuildTask(
                self._new_name(job, f"sha256:{file.path}"),
                self._action(lambda: self._run.workers.take_sha256(file)),
                doc="the file's digest, for the manifest",
                task_dep=[task.name for task in tasks],
                uptodate=[Fresh(lambda: "" if file.sha256 else "the file is new")],
                subtask_of=job.task_name,
            )
            tasks.append(digest)
        return tasks

    def _early_task(self, job: Job, piece: Piece) -> BuildTask:
        def stage() -> None:
            try:
                self._build(piece)
            except ConvlibError as error:
                # Only the plan from the complete folder counts.
                log.warning("Not converting yet: %s", error)
            finally:
                job.early.discard(piece)

        return self._piece_task(job, piece, self._new_name(job, f"early:{piece.name}"), stage)

    def _piece_task(self, job: Job, piece: Piece, name: str, work: Callable[[], None], **rest: Any) -> BuildTask:
        return BuildTask(
            name,
            self._action(work),
            [job.variant.folder],
            piece.file.path,
            doc=f"{sum(segment.tensor.nbytes for segment in piece.segments):,} bytes",
            task_dep=self._names_of(producers(piece.leaves)),
            subtask_of=job.task_name,
            **rest,
        )

    def _build(self, piece: Piece) -> None:
        self._run.workers.build(self._run.batch_of.get(piece, [piece]), self._run.advance)

    def _run_step(self, job: Job, step: Step) -> None:
        if step.reason():
            self._run.workers.run(step)
            job.heard += step.notes()
        self._run.finished.add(step)

    def _publish(self, job: Job) -> None:
        with self._run.workers.working():
            job.publish(self._run.workers.executor)

    def _action(self, work: Callable[[], object]) -> Any:
        return action(work, self._run.fail)

    def _names_of(self, steps: Iterable[Step]) -> list[str]:
        return [self._step_tasks[step] for step in steps if step in self._step_tasks]

    def _new_name(self, job: Job, part: str) -> str:
        # doit reads = as a variable and * as a wildcard.
        stem = f"{job.task_name}:" + part.replace("%", "%25").replace("=", "%3D").replace("*", "%2A")
        name, numbers = stem, count(2)
        while name in self._names:
            name = f"{stem}:{next(numbers)}"
        self._names.add(name)
        return name


def _why_stale(job: Job) -> str:
    output = job.output
    if not output:
        return job.why_unknown()
    if output.changes or not output.stale:
        return output.reason()
    return "\n    - ".join(f"{file.path}: {file.reason(file.segments) or 'it is staged'}" for file in output.stale)
