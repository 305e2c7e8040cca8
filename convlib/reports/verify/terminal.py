"""The report as text and tables. Names come from files, so they are never read as markup or as terminal codes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from convlib.reports.verify.report import TOTAL_TITLES, Report, percent, size_text

WORST = 5


def show(report: Report) -> None:
    console = Console(highlight=False)

    def say(line: str, style: str = "") -> None:
        console.print(_text(line, style), soft_wrap=True)

    say(f"{report.output}: {report.target} from {report.source}", "bold")
    if report.compared:
        console.print(_table(TOTAL_TITLES, [total.cells() for total in report.totals]))
    else:
        say(f"{len(report.weights):,} tensors, {size_text(sum(report.files.values()))}")
    if worst := [(w.name, w.type or "", percent(w.error), percent(w.limit)) for w in report.worst(WORST)]:
        console.print(_table(("Worst tensors", "Type", "Error", "Limit"), worst))
    for adapter in report.adapters:
        say(adapter.message, "yellow" if adapter.lost else "")
    for fault in report.faults:
        say(fault.message, "red")
    for note in report.notes:
        say(note)
    say(report.verdict, "bold green" if report.ok else "bold red")


def _text(text: str, style: str = "") -> Text:
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for position, title in enumerate(titles):
        table.add_column(title, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table
