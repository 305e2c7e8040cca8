"""The report as one screen of text."""

from collections.abc import Iterator, Mapping

from convlib.errors import some
from convlib.reports.inspect.contents import Contents
from convlib.reports.inspect.patterns import patterns
from convlib.sources.checkpoint import Fate

MOST_TENSOR_ROWS = 32
MOST_ROWS = 5
MOST_FILES = 12
LABEL_WIDTH = 14


def screen(contents: Contents) -> str:
    sections = [_summary(contents), _tensors(contents), _quantization(contents), _folder(contents), _findings(contents)]
    # Names come from the files, and must not steer the terminal.
    texts = ["\n".join(map(_printable, section)) for section in sections]
    return "\n\n".join(filter(None, texts))


def _printable(line: str) -> str:
    return line if line.isprintable() else "".join(letter if letter.isprintable() else " " for letter in line)


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.{0 if unit == 'bytes' else 1}f} {unit}"


def _counts(counts: Mapping[str, int]) -> str:
    return some((f"{name} {count:,}" for name, count in counts.items()), 9)


def _summary(contents: Contents) -> Iterator[str]:
    facts = dict(contents.architecture)
    names = [str(facts.pop(key)) for key in ("type", "class") if key in facts]
    sizes = ", ".join(f"{key.replace('_', ' ')} {value!s:.80}" for key, value in facts.items())
    files = [name for name, _, _ in patterns((name, None) for name in contents.files)]
    bits = f", {contents.bits_per_weight:.3f} bits per weight" if contents.bits_per_weight else ""
    rows = [
        ("Format", contents.format),
        ("Architecture", ", ".join(names) or "not stated"),
        ("", sizes),
        ("Files", f"{len(contents.files):,}, {_size(sum(contents.files.values()))}: {some(files, 3)}"),
        ("Parameters", f"{contents.parameters:,} in {_size(contents.bytes)}{bits}"),
        ("Tensors", f"{len(contents.tensors):,}"),
        ("  by dtype", _counts(contents.counts("dtype"))),
        ("  by suffix", _counts(contents.counts("suffix"))),
    ]
    yield contents.source
    yield from (f"{label:<{LABEL_WIDTH}}{text}" for label, text in rows if text)


def _tensors(contents: Contents) -> Iterator[str]:
    rows = patterns((tensor.name, (tensor.dtype, tensor.shape, tensor.bytes)) for tensor in contents.tensors)
    largest = set(sorted(rows, key=lambda row: -row[1][2] * row[2])[:MOST_TENSOR_ROWS])
    shown = [row for row in rows if row in largest]
    table = [(f"{count:,}", dtype, str(list(shape)), name) for name, (dtype, shape, _), count in shown]
    table = [("Count", "Dtype", "Shape", "Name"), *table] if table else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for count, dtype, shape, name in table:
        yield f"{count:>{widths[0]}}  {dtype:<{widths[1]}}  {shape:<{widths[2]}}  {name}"
    if rest := len(contents.tensors) - sum(count for _, _, count in shown):
        yield f"and {rest:,} more tensors in smaller groups, which --json lists"


def _quantization(contents: Contents) -> Iterator[str]:
    if contents.tensors and not contents.quantized:
        yield "No weight is quantized."
    for scheme, modules in contents.schemes.items():
        share = sum(module.parameters for module in modules) / max(contents.parameters, 1)
        percent = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
        count = "1 module" if len(modules) == 1 else f"{len(modules):,} modules"
        yield f"{scheme}: {count}, {percent} of the parameters"
        names = [name for name, _, _ in patterns((module.name, None) for module in modules)]
        yield from (f"  {line}" for line in _first(names, "patterns"))


def _folder(contents: Contents) -> Iterator[str]:
    for fate in Fate:
        paths = [
            name for name, _, _ in patterns((path, None) for path, its in contents.fates.items() if its == fate.value)
        ]
        if paths:
            yield f"{fate.value.capitalize():<{LABEL_WIDTH}}{some(paths, MOST_FILES)}"


def _findings(contents: Contents) -> Iterator[str]:
    yield from (f"Note: {note}" for note in contents.notes)
    yield from (f"PROBLEM: {line}" for line in _first(contents.problems, "problems"))


def _first(lines: list[str], kind: str) -> list[str]:
    rest = len(lines) - MOST_ROWS
    return lines if rest <= 1 else [*lines[:MOST_ROWS], f"and {rest:,} more {kind}, which --json lists"]
