"""The report as one page with no script and nothing to fetch. Every name passes through `escape`."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

from convlib.formats.shards import layer_order
from convlib.reports.verify.report import TOTAL_TITLES, Report, Weight, percent, size_text

WORST = 10
# With more layers than this, cells are too narrow for their figures, which stay in the tooltips.
LABELLED_LAYERS = 36
NUMBER = re.compile(r"(?:^|(?<=\.))[0-9]{1,6}(?=\.)")
LAYER_FILE = re.compile(r"(?:.*/)?layer-([0-9]{1,6})\.gguf")

Grid = dict[str, dict[int, list[Weight]]]
"""The weights of each projection in each layer: one, or one for each expert."""


def render(report: Report) -> str:
    lines = [*(("fault", fault.message) for fault in report.faults), *(("", note) for note in report.notes)]
    lines += [("warning" if adapter.lost else "", adapter.message) for adapter in report.adapters]
    worst = report.worst(WORST)
    return Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        output=escape(report.output),
        origin=escape(f"{report.target} from {report.source}, {size_text(sum(report.files.values()))}"),
        state="pass" if report.ok else "fault",
        verdict=escape(report.verdict),
        lines="".join(f'<li class="{style}">{escape(line)}</li>' for style, line in lines),
        maps="".join(_maps(report)),
        totals=_table(TOTAL_TITLES, [total.cells() for total in report.totals]),
        worst=f"<h2>Worst tensors</h2>{_weight_table(worst)}" if worst else "",
        file_count=f"{len(report.files):,}",
        files=_table(("File", "Size"), [(path, size_text(size)) for path, size in report.files.items()]),
        weight_count=f"{len(report.weights):,}",
        weights=_weight_table(sorted(report.weights, key=lambda weight: layer_order(weight.name))),
    )


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{title}</th>" for title in titles)
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>\n" for row in rows)
    return f'<div class="scroll"><table class="list"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _weight_table(weights: Sequence[Weight]) -> str:
    rows = [
        (w.name, w.file, w.type or "", size_text(w.bytes), percent(w.error), percent(w.limit), w.status)
        for w in weights
    ]
    return _table(("Tensor", "File", "Type", "Size", "Error", "Limit", "Status"), rows)


def _stacks(weights: Iterable[Weight]) -> dict[str, Grid]:
    """The weights by their stack of layers. The others make an unnamed stack of one layer."""
    stacks: dict[str, Grid] = {}
    for weight in weights:
        name, stack, layer = weight.name.removesuffix(".weight"), "", 0
        if match := LAYER_FILE.fullmatch(weight.file):
            stack, layer = "layer", int(match[1])
        elif match := NUMBER.search(weight.name):
            stack, layer = weight.name[: match.start()].rstrip(".") or "layer", int(match[0])
            name = NUMBER.sub("*", name[match.end() + 1 :]) or "weight"
        stacks.setdefault(stack, {}).setdefault(name, {}).setdefault(layer, []).append(weight)
    return dict(sorted(stacks.items(), key=lambda item: (not item[0], item[0])))


def _maps(report: Report) -> Iterator[str]:
    errors = [weight.error for weight in report.weights if weight.error and weight.status == "ok"]
    # The scale spans a factor of two at least, so that equal errors do not look unequal.
    high = max(errors, default=1.0)
    low = min([*errors, high / 2])
    yield f"<h2>{'Error' if report.compared else 'Integrity'} by layer and projection</h2><p class=legend>"
    if errors:
        yield f'{percent(low)} <span class="ramp"></span> {percent(high)}, on a log scale. Cells give percent.'
    sound = "exact" if report.compared else "intact"
    yield f'<span class="key"></span> {sound} <span class="key bad"></span> fault</p>'
    for stack, grid in _stacks(report.weights).items():
        rows = {name: row for name, row in sorted(grid.items()) if not errors or _has_news(row)}
        layers = sorted({layer for row in rows.values() for layer in row})
        if not rows:
            continue
        head = "".join(f"<th>{layer if stack else ''}</th>" for layer in layers)
        yield f'<div class="scroll"><table class="map"><thead><tr><th>{escape(stack) or "outside the layers"}</th>'
        yield f"{head}<th class=size>Size</th></tr></thead><tbody>"
        for name, row in rows.items():
            cells = "".join(_cell(row.get(layer, ()), low, high, len(layers) <= LABELLED_LAYERS) for layer in layers)
            size = size_text(sum(weight.bytes for cell in row.values() for weight in cell))
            yield f"<tr><th>{escape(name)}</th>{cells}<td class=size>{size}</td></tr>\n"
        yield "</tbody></table></div>"
    if errors:
        yield "<p class=aside>Rows that are exact in every layer are left out. A cell of experts shows the worst.</p>"


def _has_news(row: dict[int, list[Weight]]) -> bool:
    return any(weight.error or weight.status != "ok" for cell in row.values() for weight in cell)


def _cell(weights: Sequence[Weight], low: float, high: float, labelled: bool) -> str:
    if not weights:
        return "<td class=absent></td>"
    weight = max(weights, key=lambda weight: (weight.status != "ok", weight.error or 0))
    facts = (weight.type, size_text(weight.bytes), percent(weight.error), weight.status)
    title = escape(f"{weight.name}: {', '.join(filter(None, facts))}")
    if weight.status != "ok":
        return f'<td class="bad" title="{title}">!</td>'
    if not weight.error:
        return f'<td title="{title}"></td>'
    heat = math.log(weight.error / low) / math.log(high / low)
    figure = f"{weight.error * 100:#.2g}".rstrip(".").removeprefix("0") if labelled and weight.error > 1e-4 else ""
    return f'<td class="heat{" dark" * (heat > 0.55)}" style="--heat:{heat:.2f}" title="{title}">{figure}</td>'
