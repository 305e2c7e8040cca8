"""`convlib verify` and `doit verify:NAME`: check an output, say what was found, and have the next build repair it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from convlib.artifact import Plan
from convlib.engine.folder import forget
from convlib.engine.memory import DEFAULT_MEMORY, tile_budget
from convlib.engine.provenance import PROVENANCE, FileRecord, Provenance, read_provenance
from convlib.engine.receipts import distrust
from convlib.errors import ConvlibError, some
from convlib.model import Model
from convlib.passes.adapters.survival import survival
from convlib.reports.verify import page, terminal
from convlib.reports.verify.comparing import compare, entries
from convlib.reports.verify.integrity import check_integrity
from convlib.reports.verify.report import Adapter, Fault, Report, totals
from convlib.steps.base import producers, with_needs
from convlib.tasks.replanning import replan


def verify(
    output: Path,
    *,
    source: str | None = None,
    as_json: bool = False,
    html: Path | None = None,
    memory: int | None = None,
) -> int:
    """Print the report, and return the exit status. `output` is a folder, or a file in it."""
    folder = (output.parent if output.is_file() else output).resolve()
    budget = tile_budget(memory or DEFAULT_MEMORY)
    try:
        provenance = read_provenance(folder)
    except ConvlibError:
        _distrust(folder)
        raise
    if html and html.resolve() in {(folder / path).resolve() for path in (PROVENANCE, *provenance.files)}:
        raise ConvlibError(f"{html} is a file of the model. Give the page another name.")
    report = _examine(folder, provenance, source, budget)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        terminal.show(report)
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        html.write_text(page.render(report), "utf-8", "backslashreplace")
    return 0 if report.ok else 1


def _examine(folder: Path, provenance: Provenance, source: str | None, budget: int) -> Report:
    integrity = check_integrity(folder, provenance.files)
    faults, notes, adapters, compared = list(integrity.faults), list(integrity.notes), [], False
    weights = [entry.weight(integrity.damaged) for entry in entries(provenance.files) if entry.is_weight]
    if faults:
        _distrust(folder)
    if any(fault.kind != "stray" for fault in faults):
        notes.append("To repair the damage, run the build again, or fetch the files named again.")
    try:
        if planned := replan(folder, source):
            model, plan = planned
            own = _without_siblings(provenance.files, plan)
            compared_weights, differences = compare(folder, own, plan, integrity.damaged, budget)
            weights = [*compared_weights, *(weight for weight in weights if weight.file not in own)]
            if others := provenance.files.keys() - own.keys():
                notes.append(f"Other variants, so checked against their digests alone: {some(sorted(others))}.")
            if differences:
                _compute_again(folder, plan, {name for fault in differences for name in fault.tensors})
            faults, compared = faults + differences, True
            # The shares are taken from the plan's tensors, which are the output's only if nothing differs.
            adapters = [] if differences else _adapters(model, plan)
        else:
            notes.append("The source is not at hand, so no error was measured. Name it with --source.")
    except ConvlibError as error:
        faults.append(Fault("source", f"The output cannot be compared with its source: {error}"))
    recipe = provenance.recipe
    sizes = {path: record.size for path, record in provenance.files.items()}
    identity = (folder.name, recipe.target, recipe.source.name)
    return Report(not faults, *identity, compared, faults, notes, adapters, totals(weights), sizes, weights)


def _without_siblings(records: Mapping[str, FileRecord], plan: Plan) -> dict[str, FileRecord]:
    planned = {artifact.path for artifact in plan.artifacts}
    if planned.isdisjoint(records):
        return dict(records)
    return {path: record for path, record in records.items() if path in planned or not plan.is_sibling(path)}


def _compute_again(folder: Path, plan: Plan, weights: set[str]) -> None:
    """A garbled download leaves receipts that look current. Drop them, so that the next build mends the weights."""
    modules = {name.rpartition(".")[0] for name in weights}
    slots = (slot for artifact in plan.artifacts for slot in artifact.slots if slot.name in weights)
    for step in with_needs(producers(leaf for slot in slots for leaf in slot.tensor.leaves), pending=False):
        step.forget()
    # On a read-only disk, or during a build, the report still matters.
    with contextlib.suppress(OSError, ConvlibError):
        forget(folder, lambda _, record: bool(record.name) and record.name.rpartition(".")[0] in modules)


def _adapters(model: Model, plan: Plan) -> list[Adapter]:
    tensors = [slot.tensor for artifact in plan.artifacts for slot in artifact.slots]
    shares = survival(model, tensors) if model.adapters else []
    return [Adapter(share.adapter, share.share, share.lost, str(share)) for share in shares]


def _distrust(folder: Path) -> None:
    # On a read-only disk there is nothing to repair, and the report still matters.
    with contextlib.suppress(OSError):
        distrust(folder)
