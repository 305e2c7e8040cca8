"""Cases, named `LOADER/ARCHITECTURE`, as Markdown."""

from textwrap import fill

LOADERS = ("mlx-lm", "mlx-vlm")


def listed(cases: list[str]) -> str:
    names = {loader: [f"`{c.split('/')[1]}`" for c in cases if c.startswith(f"{loader}/")] for loader in LOADERS}
    return "\n\n".join(fill(f"**{loader}:** {', '.join(each)}", 120) for loader, each in names.items() if each)


def row(label: str, cases: list[str]) -> str:
    """The count for each loader, and that of distinct architectures."""
    counts = (sum(case.startswith(f"{loader}/") for case in cases) for loader in LOADERS)
    return f"| {label} | {' | '.join(map(str, counts))} | {len({case.split('/')[1] for case in cases})} |"
