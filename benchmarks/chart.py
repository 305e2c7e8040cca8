"""`python -m benchmarks.chart` draws docs/speed.svg from the table in docs/benchmarks.md."""

from html import escape
from pathlib import Path

from benchmarks.cases import CASES

DOCS = Path(__file__).parents[1] / "docs"
SHOWN = (
    "gguf",
    "gguf-q8",
    "gguf-smollm",
    "lora-mlx",
    "muse",
    "mlx",
    "mlx-experts",
    "mlx-smollm",
    "mlx-tiny",
    "mlx-many",
)
WIDTH, LABELS, BARS, ROW, TOP = 860, 300, 340, 26, 44


def speed_ups(page: str) -> list[tuple[str, str, float]]:
    """The job, peer and ratio of each shown row, the largest first."""
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in page.splitlines() if line.startswith("|")]
    titles = {case.title for case in CASES if case.name in SHOWN}
    found = [(row[0], row[4], float(row[-1].removesuffix("x"))) for row in rows if row[0] in titles]
    return sorted(found, key=lambda row: -row[2])


def chart(rows: list[tuple[str, str, float]]) -> str:
    scale, height = BARS / rows[0][2], TOP + ROW * len(rows) + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"',
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the peer: whole jobs on two cores</text>',
    ]
    for mark in (1, 5):
        x = LABELS + mark * scale
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{height - 24}" stroke="#999" stroke-dasharray="3"/>')
        parts.append(f'<text x="{x:.0f}" y="{height - 10}" text-anchor="middle" fill="#555">{mark}x</text>')
    for number, (job, peer, ratio) in enumerate(rows):
        y = TOP + number * ROW
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(job)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{ratio * scale:.0f}" height="18" fill="#2b6cb0"/>',
            f'<text x="{LABELS + max(ratio, 5) * scale + 6:.0f}" y="{y + 14}">{ratio:.1f}x '
            f'<tspan fill="#555">{escape(peer)}</tspan></text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(speed_ups((DOCS / "benchmarks.md").read_text())))
