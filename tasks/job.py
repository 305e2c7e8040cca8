"""One variant on its way: waiting for its inputs, planned, compared with its folder, and published."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from convlib.engine import guards
from convlib.engine.executor import Executor
from convlib.engine.output import Output, examine_output
from convlib.engine.pieces import Piece
from convlib.engine.staleness import Comparison
from convlib.errors import ConvlibError, some
from convlib.steps import Awaiting, Computation, Step
from convlib.steps.base import producers, with_needs
from convlib.tasks.local_recipe import save_local_recipe
from convlib.tasks.ownership import Claim, claim, other_variants
from convlib.tasks.planning import Planned, Planner, public_recipe
from convlib.tasks.recipes import Variant


@dataclass(eq=False)
class Job:
    variant: Variant
    makers: Sequence[str] = ()
    """The tasks that make its source, adapters or other inputs."""
    planned: Planned | Awaiting[Planned] | None = None
    awaited: Sequence[Step] = ()
    """The Steps that must run before it can go on."""
    output: Output | None = None
    guess: Output | None = None
    """What the output will probably be, while Steps are awaited."""
    early: set[Piece] = field(default_factory=set)
    """The pieces of the guess that are still to be staged."""
    heard: list[str] = field(default_factory=list)
    """The notes of the Steps that ran."""
    _past_steps: list[Step] = field(default_factory=list)

    @property
    def task_name(self) -> str:
        return f"convert:{self.variant.name}"

    @property
    def is_finished(self) -> bool:
        return bool(self.output and not self.output.reason())

    @cached_property
    def claim(self) -> Claim:
        return claim(self.variant)

    def plan(self, planner: Planner) -> None:
        """Go as far as the Steps that are done allow. Those that were awaited have run."""
        self._past_steps += self.awaited
        self.guess, self.awaited = None, ()
        if isinstance(self.planned, Awaiting):
            self.planned = self.planned.then()
        elif not self.planned:
            self.planned = planner.plan(self.variant)
        while isinstance(self.planned, Awaiting):
            if any(step.reason() for step in self.planned.steps):
                self.awaited = self.planned.steps
                return
            self._past_steps += self.planned.steps
            self.planned = self.planned.then()

    def examine(self, planned: Planned, comparison: Comparison) -> Output:
        variant = self.variant
        recipe = public_recipe(variant, planned.model)
        siblings = partial(other_variants, variant)
        return examine_output(variant.folder, planned.plan, recipe, comparison, self.claim.may_stay, siblings)

    def check(self, output: Output) -> None:
        """Raise what a build of this folder would refuse before writing."""
        if output.plan.may_join_source and isinstance(self.planned, Planned):
            touched = (output.folder / path for path in (*output.paths, *output.obsolete, *output.foreign))
            guards.check_spared(touched, [*self.variant.input_paths, *self.planned.source_paths])
        self.claim.check(output)
        guards.refuse_foreign(output.folder, output.foreign, self.variant.settings.force)
        for step in output.plan.steps if output.reason() else ():
            if not step.reason():
                step.notes()

    def steps(self, *, needed: bool) -> list[Step]:
        """Every Step behind the output, or those that must run. Each comes after those that it needs."""
        if not self.output:
            direct = list(self.awaited)
        elif needed:
            direct = list(self.output.plan.steps if self.output.reason() else ())
            direct += producers(leaf for piece in self.output.pieces for leaf in piece.leaves)
        else:
            segments = (segment for file in self.output.files for segment in file.segments)
            direct = [*self.output.plan.steps, *producers(leaf for each in segments for leaf in each.tensor.leaves)]
        return with_needs(direct, pending=True) if needed else with_needs([*self._past_steps, *direct], pending=False)

    def publish(self, executor: Executor) -> None:
        output = self.output
        assert output
        if output.changes:
            return

        def before_publishing() -> None:
            self.check(output)
            self.claim.check_built(output)
            self.save_records()

        output.finish(executor, before_publishing)

    def save_records(self) -> None:
        assert self.output and isinstance(self.planned, Planned)
        files = (step.file for step in self.steps(needed=False) if isinstance(step, Computation))
        self.claim.save(self.output, [file.entry.name for file in files if file.entry])
        save_local_recipe(self.variant, self.planned.model)

    def why_unknown(self) -> str:
        """What it waits for, while it has no output."""
        names = [step.name for step in self.awaited] or self.makers
        return f"not known until {some(names)} {'has' if len(names) == 1 else 'have'} run"

    def notes(self) -> list[str]:
        output = self.output or self.guess
        notes = list(self.planned.model.notes) if isinstance(self.planned, Planned) else []
        if output:
            notes += output.plan.notes
            for step in output.plan.steps:
                # A finished output is not refused afterwards.
                with contextlib.suppress(ConvlibError):
                    notes += () if step.reason() else step.notes()
            notes += output.changes.notes if output.changes else ()
        return list(dict.fromkeys([*notes, *self.heard]))
