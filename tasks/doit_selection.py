"""From a doit command line to the tasks that it needs. Only what is selected is planned."""

import fnmatch
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from doit import doit_cmd
from doit.task import Task

from convlib.engine.receipts import STATE
from convlib.errors import ConvlibError, unknown
from convlib.tasks import boundary
from convlib.tasks.chains import Chains
from convlib.tasks.doit_tasks import BuildTask, action, as_doit_error, recipe_task, unplanned_task
from convlib.tasks.graph import Graph
from convlib.tasks.keys import Given, Settings, declared
from convlib.tasks.recipes import RECIPES, Recipe, Variant, given, read_recipes
from convlib.tasks.reporter import Reporter
from convlib.tasks.run import Run
from convlib.tasks.selection import Catalogue, recipe_keys

VERBS = ("convert", "inspect", "verify")
# These must work without the source.
UNPLANNED = ("clean", "forget")


class Selection:
    def __init__(self, options: Any, typed_in: Path) -> None:
        """`options` are doit's own."""
        self.reporter = Reporter(sys.stdout)
        self._options = options
        self._typed_in = typed_in

    def tasks(self, cmd: Any, own: Sequence[Task]) -> list[Task]:
        """Our tasks, beside dodo.py's own."""
        with as_doit_error():
            tasks = self._recipe_tasks(cmd, own)
        if cmd.get_name() in ("forget", "clean"):
            _forget_receipts_too(cmd.dep_manager, tasks)
        return tasks

    def _recipe_tasks(self, cmd: Any, own: Sequence[Task]) -> list[Task]:
        command, selected = cmd.get_name(), list(cmd.sel_tasks or ())
        recipes = read_recipes(Path.cwd() / RECIPES)
        needs_a_name = cmd.execute_tasks or (command == "forget" and not self._options.get("forget_all"))
        if needs_a_name and not selected and not own:
            raise ConvlibError(
                f"Name a task, such as convert:{next(iter(recipes), 'NAME')}. `doit list` shows them all."
            )
        _check_names(command, selected, recipes, own)
        catalogue = Catalogue(recipes, self._overrides(recipes, own))
        everything = not selected and not cmd.execute_tasks
        chains = Chains(catalogue, {_absolute(target): task.name for task in own for target in task.targets})
        wanted = [] if everything else _follow(command, selected, own, catalogue, chains)
        if cmd.execute_tasks and chains.variants:
            # Planning may take a while.
            boundary.own_the_process()
        run = _start_run(chains, own, writing=cmd.execute_tasks)
        if cmd.execute_tasks:
            self._begin(run)
        tasks: dict[str, Task] = {task.name: task for task in Graph(run).tasks()}
        if everything and command == "list" and (self._options["subtasks"] or self._options["status"]):
            tasks |= {task.name: task for task in _tasks_at_hand(catalogue, chains.targets, own)}
        # Other tasks of dodo.py may depend on recipes, and doit wants every dependency to exist.
        needed = [name for task in own for name in (*task.task_dep, *task.setup_tasks) if _is_ours(name)]
        names = [f"{verb}:{recipe}" for recipe in recipes for verb in VERBS] if everything else [*wanted, *needed]
        for name in names:
            for task in _named_tasks(catalogue, name, tasks):
                tasks.setdefault(task.name, task)
        if not own or command == "info":
            known = [*tasks, *(task.name for task in own)]
            for name in selected:
                if name not in known and not fnmatch.filter(known, name):
                    raise unknown("task", name, [*known, *(f"{verb}:{recipe}" for recipe in recipes for verb in VERBS)])
        return list(tasks.values())

    def _overrides(self, recipes: Mapping[str, Recipe], own: Sequence[Task]) -> dict[str, Given]:
        variables = given(doit_cmd._CMDLINE_VARS or {}, self._typed_in)
        if not own or not variables:
            return variables
        # The other tasks may read variables of their own. One that looks like a key is ours, if misspelt.
        keys = [*declared(Settings), *recipe_keys(recipes)]
        return {name: value for name, value in variables.items() if get_close_matches(name, keys, cutoff=0.75)}

    def _begin(self, run: Run) -> None:
        self.reporter.run = run
        if not run.jobs:
            return
        if self._options["par_type"] != "thread":
            run.close()
            raise ConvlibError("Recipes run on threads. Leave out -P, and set `jobs` or `scheduler` for more cores.")
        self._options["num_process"] = self._options["num_process"] or run.threads


def _is_ours(name: str) -> bool:
    verb, _, subject = name.partition(":")
    return verb in VERBS and bool(subject)


def _check_names(command: str, selected: Sequence[str], recipes: Mapping[str, Recipe], own: Sequence[Task]) -> None:
    """Refuse the usual slips before anything is planned, staged or downloaded."""
    for name in selected:
        if "*" in name and command not in ("run", "clean"):
            raise ConvlibError(f"`doit {command}` takes no wildcard. Name a task; `doit list` shows them all.")
        if command == "ignore" and name.startswith("convert:"):
            # `forget` works without a plan, so it could not find the files' tasks to undo this.
            raise ConvlibError("`doit ignore` does not apply to recipes. Only those that you name are built.")
        # Other tasks may have any name, and flags of their own.
        if own or _is_ours(name):
            continue
        if name.startswith("-"):
            raise ConvlibError(
                f"{name} is no task. doit's flags go before the task, keys are typed as KEY=VALUE, "
                "and a dry run is `convlib build NAME --dry-run`."
            )
        verbs = VERBS if ":" in name else ("convert",)
        raise unknown("task", name, [f"{verb}:{recipe}" for recipe in recipes for verb in verbs])


def _subject(name: str) -> str:
    return name.split(":")[1]


def _needs_plan(command: str, name: str, own: Mapping[str, Task]) -> bool:
    names_a_part = name.count(":") > 1
    return name.startswith("convert:") and name not in own and (command not in UNPLANNED or names_a_part)


def _follow(
    command: str, selected: Sequence[str], own: Sequence[Task], catalogue: Catalogue, chains: Chains
) -> list[str]:
    """Add to `chains` every variant that the selected tasks need, and return our tasks among all that they reach."""
    tasks = {task.name: task for task in own}
    by_target = {str(target): task.name for task in own for target in task.targets}
    needs: dict[str, list[str]] = {}
    reached = list(selected or tasks)
    chains.add(
        each for name in reached if _needs_plan(command, name, tasks) for each in catalogue.select(_subject(name))
    )
    for name in reached:
        if _needs_plan(command, name, tasks):
            variants = catalogue.select(_subject(name))
            chains.add(variants)
            members = [f"convert:{variant.name}" for variant in variants]
            needs[name] = [member for member in members if member != name]
        for task in (tasks[match] for match in fnmatch.filter(tasks, name)):
            if command not in UNPLANNED:
                makers = (maker for path in task.file_dep for maker in chains.recipe_makers(_absolute(path)))
                task.task_dep += {f"convert:{maker.name}" for maker in makers}.difference(task.task_dep)
            implicit = [by_target[path] for path in task.file_dep if path in by_target]
            needs[task.name] = [*task.task_dep, *task.setup_tasks, *task.wild_dep, *implicit]
            reached += [other for other in needs[task.name] if other not in reached]
        makers_of_inputs = {maker for makers in chains.variants.values() for maker in makers if maker in tasks}
        reached += makers_of_inputs.difference(reached)
    chains.check_no_cycle(needs)
    return [name for name in reached if _is_ours(name) and name not in tasks]


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def _start_run(chains: Chains, own: Sequence[Task], *, writing: bool) -> Run:
    run = Run(chains.variants, writing=writing)
    if not writing:
        # Only running a user's task tells whether it is stale, so a report goes by what it made last.
        run.finished.update(task.name for task in own if all(map(os.path.exists, task.targets)))
    run.start()
    return run


def _tasks_at_hand(catalogue: Catalogue, targets: Mapping[Path, str], own: Sequence[Task]) -> Iterator[Task]:
    """The tasks of each variant that has a local source or has been started. The rest would need the network."""

    def is_at_hand(variant: Variant) -> bool:
        source = variant.settings.source.path
        return (variant.folder / STATE).is_dir() or bool(source and source.exists() and not variant.settings.wait)

    for variant in (each for recipe in catalogue.recipes for each in catalogue.variants(recipe)):
        name = f"convert:{variant.name}"
        try:
            if is_at_hand(variant):
                chains = Chains(catalogue, targets)
                chains.add([variant])
                chains.check_no_cycle({})
                tasks = Graph(_start_run(chains, own, writing=False)).tasks()
                yield from (task for task in tasks if name in (task.name, task.subtask_of))
        except ConvlibError as error:
            print(f"{name} cannot be planned: {boundary.one_line(error)}", file=sys.stderr)


def _named_tasks(catalogue: Catalogue, name: str, tasks: Mapping[str, Task]) -> Iterator[Task]:
    """The caller adds each to `tasks`, unless a planned one of that name is there."""
    verb, subject = name.split(":")[:2]
    variants = catalogue.select(subject)
    if verb == "inspect":
        for title, variant in (
            {each.name: each for each in variants} if "*" in subject else {subject: variants[0]}
        ).items():
            yield BuildTask(f"inspect:{title}", action(partial(_inspect, variant)), doc="describe the source")
        return
    for variant in variants:
        if verb == "convert":
            yield unplanned_task(variant)
        else:
            yield BuildTask(f"verify:{variant.name}", action(partial(_verify, variant)), doc="check the built files")
    members = [f"{verb}:{variant.name}" for variant in variants]
    if f"{verb}:{subject}" not in members and "*" not in subject:
        folders = [variant.folder for variant in variants] if verb == "convert" else []
        yield recipe_task(f"{verb}:{subject}", [tasks[member] for member in members], folders)


def _inspect(variant: Variant) -> None:
    from convlib.reports.inspect import inspect

    if inspect(variant.settings.source, as_json=False):
        raise ConvlibError(f"{variant.settings.source} is inconsistent.")


def _verify(variant: Variant) -> None:
    from convlib.tasks.verify import verify

    if verify(variant.folder, source=None, as_json=False, html=None, memory=variant.settings.memory):
        raise ConvlibError(f"{variant.folder} failed verification. `doit convert:{variant.name}` repairs it.")


def _forget_receipts_too(state: Any, tasks: Sequence[Task]) -> None:
    """doit forgets a task by removing it from its own state, which holds nothing of ours."""
    ours = {task.name: task for task in tasks if isinstance(task, BuildTask)}
    remove, remove_all = state.remove, state.remove_all

    def forget(name: str) -> None:
        remove(name)
        if name in ours:
            ours[name].forget()

    def forget_all() -> None:
        remove_all()
        for task in ours.values():
            task.forget()

    state.remove, state.remove_all = forget, forget_all
