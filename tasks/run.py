"""One run: the selected variants, their locks and executors, and the work that doit's tasks do."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Condition, Event, Lock, Semaphore

from convlib.engine import guards
from convlib.engine.executor import Executor
from convlib.engine.folder import locked
from convlib.engine.groups import group_segments
from convlib.engine.local import LocalExecutor
from convlib.engine.memory import tile_budget
from convlib.engine.output import Output
from convlib.engine.pieces import Piece, build_pieces
from convlib.engine.staleness import Staleness
from convlib.errors import Cancelled, ConvlibError
from convlib.files import SourceFile
from convlib.model import Model
from convlib.steps.base import complete, producers
from convlib.tasks.keys import Settings
from convlib.tasks.planning import Planner, public_recipe, save_local_recipe
from convlib.tasks.recipes import Variant

# Tasks beyond the executor's own number wait for their sources, so a late shard holds up no other.
WAITING_TASKS = 5


@dataclass(frozen=True, eq=False)
class Job:
    variant: Variant
    model: Model
    output: Output

    @cached_property
    def notes(self) -> list[str]:
        notes = [*self.model.notes, *self.output.notes]
        # The sample reads weights, so it waits until the build has brought them here.
        if self.model.adapters and all(file.at_hand for file in self.model.weight_files):
            from convlib.passes.adapters.survival import survival_notes

            notes += survival_notes(self.model, self.output.plan)
        return list(dict.fromkeys(notes))


@dataclass(eq=False)
class _Twins:
    """Pieces of several variants that read the same tensors. The first of their tasks builds them all."""

    pieces: list[Piece] = field(default_factory=list)
    lock: Lock = field(default_factory=Lock)


class Run:
    def __init__(self, variants: Sequence[Variant], *, writing: bool, guess: Model | None = None) -> None:
        """Plan and survey. A run that is `writing` also takes the locks, and refuses what cannot end well."""
        self.advance: Callable[[int], None] = lambda size: None
        self.failure: BaseException | None = None
        self._held = ExitStack()
        self._stopped = Event()
        self._busy = 0
        self._idle = Condition()
        self._executor: Executor | None = None
        self._twins: dict[Piece, _Twins] = {}
        _check_distinct(variants)
        if writing and not guess:
            _build_while_waiting(variants)
        try:
            self.jobs = self._survey(variants, writing, Planner(waits=writing, guess=guess))
            if writing and self.jobs:
                self._prepare()
        except BaseException:
            self.close()
            raise

    @property
    def threads(self) -> int:
        """How many tasks should run at once."""
        return self._executor.parallel + WAITING_TASKS if self._executor else 1

    @property
    def pending(self) -> list[Piece]:
        return [piece for job in self.jobs for piece in job.output.pieces if piece.pending]

    @property
    def sources(self) -> list[SourceFile]:
        """The files that the pending pieces read, in the order of their first use."""
        return list(dict.fromkeys(leaf.file for piece in self.pending for leaf in piece.leaves))

    @property
    def downloads(self) -> Counter[Path]:
        """The bytes still to download, by the folder that they go to."""
        return sum(
            (Counter(f.producer.disk_needed) for f in self.sources if f.producer and f.producer.reason()),
            Counter[Path](),
        )

    @property
    def memory(self) -> int:
        """One process runs every recipe, so the lowest cap holds."""
        return min(job.variant.settings.memory for job in self.jobs)

    def largest_tile(self) -> int:
        """The most memory that one tile takes. Raises if that cannot fit under the cap."""
        budget = tile_budget(self.memory)
        orders = ([piece.write(segment) for segment in piece.pending] for piece in self.pending)
        return max((group.weight for writes in orders for group in group_segments(writes, budget)), default=0)

    def check(self) -> None:
        """Raise what a build would refuse before writing."""
        for job in self.jobs:
            guards.refuse_foreign(job.output.folder, job.output.foreign, job.variant.settings.force)
        self.largest_tile()
        guards.check_room(self.downloads, "Make room, or set `stream` to keep no copy of the source.")
        guards.check_room({**self.downloads, **{job.output.folder: job.output.disk_needed for job in self.jobs}})

    def build(self, piece: Piece) -> None:
        twins = self._twins.get(piece, _Twins())
        with self._working(), twins.lock:
            if not piece.pending or not self._executor:
                return
            pieces = [twin for twin in twins.pieces if twin.pending]
            for step in producers(leaf for twin in pieces for leaf in twin.leaves):
                complete(step)
            with self._slots:
                if self._stopped.is_set():
                    raise Cancelled
                build_pieces(pieces, self._executor, self.advance)

    def finish(self, job: Job) -> None:
        with self._working():
            for step in job.output.plan.steps if job.output.stale else ():
                complete(step)
                job.output.notes += step.notes()
            job.output.finish()
            save_local_recipe(job.variant, job.model)

    def stop(self) -> None:
        self._stopped.set()
        if self._executor:
            self._executor.cancelled.set()

    def close(self) -> None:
        """Stop, and give up the locks once nothing writes any more."""
        self.stop()
        with self._idle:
            self._idle.wait_for(lambda: not self._busy)
        self._held.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._idle:
            if self._stopped.is_set():
                raise Cancelled
            self._busy += 1
        try:
            yield
        finally:
            with self._idle:
                self._busy -= 1
                self._idle.notify_all()

    def _survey(self, variants: Sequence[Variant], writing: bool, planner: Planner) -> list[Job]:
        survey = Staleness()
        for variant in variants:
            tile_budget(variant.settings.memory)
        plans = [planner.plan(variant) for variant in variants]
        for variant in variants if writing else ():
            self._held.enter_context(locked(variant.folder))
        return [
            Job(variant, model, Output(variant.folder, plan, public_recipe(variant, model), survey))
            for variant, (model, plan) in zip(variants, plans, strict=True)
        ]

    def _prepare(self) -> None:
        self.check()
        for job in self.jobs:
            job.output.prepare()
        by_reads: dict[Hashable, _Twins] = {}
        for job in self.jobs:
            taken: set[Hashable] = set()
            for piece in job.output.pieces:
                reads = frozenset(leaf for segment in piece.segments for leaf in segment.tensor.leaves)
                key = reads if reads and reads not in taken else piece
                taken.add(key)
                self._twins[piece] = by_reads.setdefault(key, _Twins())
                self._twins[piece].pieces.append(piece)
        if self.pending:
            self._executor = self._start_executor([job.variant.settings for job in self.jobs])
            self._slots = Semaphore(self._executor.parallel)

    def _start_executor(self, settings: Sequence[Settings]) -> Executor:
        if len(schedulers := {each.scheduler for each in settings}) > 1:
            raise ConvlibError("The selected recipes name different schedulers. Build them one at a time.")
        if not (scheduler := schedulers.pop()):
            local = LocalExecutor(self.memory, min((each.jobs for each in settings if each.jobs), default=None))
            self._held.callback(local.close)
            return local
        from convlib.engine.cluster import ClusterExecutor

        cluster = ClusterExecutor(scheduler, self.memory)
        self._held.callback(cluster.close)
        sources = {leaf.file.local_path for piece in self.pending for leaf in piece.leaves}
        cluster.check(sorted({piece.file.staged for piece in self.pending} | {path for path in sources if path}))
        return cluster


def _build_while_waiting(variants: Sequence[Variant]) -> None:
    """Stage the pieces whose shards have arrived. Only the run that plans from the complete folder publishes."""
    for path in dict.fromkeys(filter(None, (each.settings.source.path for each in variants if each.settings.wait))):
        from convlib.sources.waiting import Absent, arrivals, log

        readers = [variant for variant in variants if variant.settings.source.path == path]
        for guess in arrivals(path):
            try:
                with closing(Run(readers, writing=True, guess=guess)) as run:
                    for piece in run.pending:
                        if not any(isinstance(leaf.file, Absent) for leaf in piece.leaves):
                            run.build(piece)
            except ConvlibError as error:
                log.warning("Not converting yet: %s", error)


def _check_distinct(variants: Sequence[Variant]) -> None:
    names: dict[Path, str] = {}
    for variant in variants:
        if (other := names.setdefault(variant.folder.resolve(), variant.name)) != variant.name:
            raise ConvlibError(
                f"{other} and {variant.name} would both go to {variant.folder}. Put {{variant}} in `output`."
            )
