"""One run: its jobs, their locks, and the workers that they share. Jobs are planned as soon as they can be."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from convlib.engine import guards
from convlib.engine.executor import Executor
from convlib.engine.folder import locked
from convlib.engine.groups import group_segments
from convlib.engine.memory import beside_plan, plan_size, step_memory, tile_budget
from convlib.engine.output import Output
from convlib.engine.pieces import Piece, batches
from convlib.engine.staleness import Comparison
from convlib.errors import ConvlibError
from convlib.steps import Computation, Step
from convlib.steps.awaiting import guessed
from convlib.tasks.job import Job
from convlib.tasks.planning import Planned, Planner
from convlib.tasks.recipes import Variant
from convlib.tensor.stored import Stored

if TYPE_CHECKING:
    from convlib.engine.workers import Workers

# Threads beyond the executor's own number run downloads, or wait for room, so that neither holds up the other.
SPARE_THREADS = 16

log = logging.getLogger(__name__)


class Run:
    """A run that is `writing` takes the locks, and refuses what cannot end well."""

    def __init__(self, variants: Mapping[Variant, Sequence[str]], *, writing: bool) -> None:
        """Each variant comes with the tasks that make its inputs."""
        self.jobs = [Job(variant, makers) for variant, makers in variants.items()]
        self.writing = writing
        self.failure: BaseException | None = None
        self.finished: set[str | Step] = set()
        """The Steps that have run, and the tasks of others that are done."""
        self.batch_of: dict[Piece, list[Piece]] = {}
        self.bytes_to_build = 0
        self.advance: Callable[[int], None] = lambda size: None
        self._planner = Planner(waits=writing)
        self._digests: dict[Stored, str] = {}
        self._locked: set[Job] = set()
        self._held = contextlib.ExitStack()

    @property
    def memory(self) -> int:
        """One process runs every recipe, so the lowest cap holds."""
        return min(job.variant.settings.memory for job in self.jobs)

    @property
    def threads(self) -> int:
        """How many tasks should run at once."""
        if all(job.is_finished for job in self.jobs):
            return 1
        return self.workers.executor.parallel + SPARE_THREADS

    @cached_property
    def workers(self) -> "Workers":
        from convlib.engine.workers import Workers

        return Workers(self._start_executor())

    def start(self) -> None:
        try:
            _check_distinct([job.variant for job in self.jobs])
            for job in self.jobs:
                tile_budget(job.variant.settings.memory)
            self.plan_what_is_ready()
        except BaseException:
            self.close()
            raise

    def plan_what_is_ready(self) -> None:
        """Take each job as far as it can go. Jobs that go on together can share their reads."""
        while ready := [job for job in self.jobs if self._is_ready(job)]:
            for job in ready:
                job.plan(self._planner)
            for job in ready:
                self._examine(job)
            if self.writing:
                self.check(ready)
                self._prepare(ready)

    def check(self, jobs: Sequence[Job]) -> None:
        """Raise what a build would refuse before writing."""
        for job in jobs:
            if job.output:
                job.check(job.output)
        self.largest_work(jobs)
        checked = [job for job in jobs if job.variant.settings.check_disk]
        for_steps = disk_for_steps(checked)
        for_outputs = {job.output.folder: job.output.disk_needed for job in checked if job.output}
        guards.check_room(for_steps, "Make room, or set `stream` to keep no copy of a Hub source.")
        guards.check_room({**for_steps, **for_outputs})

    def largest_work(self, jobs: Sequence[Job]) -> int:
        """The most memory that one tile or Step takes. Raises if that cannot fit under the cap."""
        budget = tile_budget(self._memory_for_work())
        sizes = [0]
        for job in jobs:
            sizes += [step_memory(step, budget) for step in job.steps(needed=True) if isinstance(step, Computation)]
            for piece in job.output.pieces if job.output else ():
                sizes += [group.tiling.memory for group in group_segments(piece.to_compute, budget)]
        return max(sizes)

    def fail(self, error: BaseException) -> bool:
        """Stop the other tasks. Returns whether this is the first fault, which is the only one reported."""
        if self.failure:
            return False
        self.failure = error
        if "workers" in vars(self):
            self.workers.stop()
        return True

    def close(self) -> None:
        """Stop, and give up the locks once nothing writes any more."""
        if "workers" in vars(self):
            self.workers.close()
        self._held.close()

    def _memory_for_work(self) -> int:
        plans = [job.planned for job in self.jobs if isinstance(job.planned, Planned)]
        sources = {id(each.model): (each.model.packed or each.model) for each in plans}
        leaves = sum(len(stored.tensors) for model in sources.values() for stored in (model, *model.adapters))
        uses = sum(len(each.model.tensors) for each in plans)
        segments = sum(len(artifact.parts) for each in plans for artifact in each.plan.artifacts)
        return beside_plan(self.memory, plan_size(leaves, uses, segments))

    def _is_ready(self, job: Job) -> bool:
        if job.output or job.early:
            return False
        done = self.finished | {
            other.task_name for other in self.jobs if other.task_name in job.makers and other.is_finished
        }
        return done.issuperset(job.makers) and all(step in done or not step.reason() for step in job.awaited)

    def _examine(self, job: Job) -> None:
        if isinstance(job.planned, Planned):
            output = self._compare(job, job.planned)
            if output.undecided:
                job.awaited = output.undecided
                job.guess = None if self.writing else output
            else:
                job.output = output
        elif not self.writing or any(step.idle for step in job.awaited):
            self._guess(job)

    def _guess(self, job: Job) -> None:
        try:
            likely = guessed(job.planned)
            job.guess = likely and self._compare(job, likely)
            if job.guess and self.writing:
                job.check(job.guess)
        except ConvlibError as error:
            job.guess = None
            if not self.writing:
                raise
            log.warning("Not converting yet: %s", error)

    def _compare(self, job: Job, planned: Planned) -> Output:
        if self.writing and job not in self._locked:
            self._held.enter_context(locked(job.variant.folder))
            self._locked.add(job)
        return job.examine(planned, Comparison(self._digests))

    def _prepare(self, jobs: Sequence[Job]) -> None:
        if not all(job.is_finished for job in jobs):
            # A cluster that cannot be reached is refused before anything is staged.
            self.workers.executor.check([])
        pieces: list[Piece] = []
        for job in jobs:
            if job.output:
                job.output.prepare()
                pieces += [piece for piece in job.output.pieces if piece.pending]
            elif job.guess:
                job.guess.prepare()
                early = [piece for piece in job.guess.pieces if piece.pending and piece.can_be_built]
                job.early, pieces = set(early), pieces + early
            if job.is_finished:
                with contextlib.suppress(OSError):
                    job.save_records()
        for batch in batches(pieces):
            self.batch_of |= dict.fromkeys(batch, batch)
        self.bytes_to_build += sum(piece.pending_bytes for piece in pieces)
        if pieces:
            sources = {leaf.file.local_path for piece in pieces for leaf in piece.leaves}
            self.workers.executor.check(sorted({piece.file.staged for piece in pieces} | set(filter(None, sources))))

    def _start_executor(self) -> Executor:
        settings = [job.variant.settings for job in self.jobs]
        if len(schedulers := {each.scheduler for each in settings}) > 1:
            raise ConvlibError("The selected recipes name different schedulers. Build them one at a time.")
        if scheduler := schedulers.pop():
            from convlib.engine.cluster import ClusterExecutor

            return ClusterExecutor(scheduler, self.memory)
        from convlib.engine.local import LocalExecutor

        return LocalExecutor(self._memory_for_work(), min((each.jobs for each in settings if each.jobs), default=None))


def disk_for_steps(jobs: Iterable[Job]) -> Counter[Path]:
    """The bytes that downloads and other Steps will still write, by the folder that they go to."""
    total: Counter[Path] = Counter()
    for step in {step for job in jobs for step in job.steps(needed=True)}:
        total.update(step.disk_needed)
    return +total


def _check_distinct(variants: Sequence[Variant]) -> None:
    names: dict[str, str] = {}
    for variant in variants:
        other = names.setdefault(guards.folded(str(variant.folder.resolve())), variant.name)
        if other != variant.name:
            raise ConvlibError(
                f"{other} and {variant.name} would both go to {variant.folder}. Put {{variant}} in `output`."
            )
