"""`python -m benchmarks [CASE...]` prints the matrix as Markdown."""

import dataclasses
import sys
from argparse import ArgumentParser
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.measure import Bench, Row
from benchmarks.peers import Tools, Unavailable

HEAD = """| Job | convlib | Peak RSS | I/O only | Peer | Peer's time | Peer's RSS | Speed-up |
|---|--:|--:|--:|---|--:|--:|--:|"""


def line(row: Row) -> str:
    cells = [row.title, f"{row.ours.seconds:.2f} s", f"{row.ours.peak >> 20:,} MiB"]
    cells.append(f"{row.io_only:.2f} s" if row.io_only else "")
    if row.peer:
        steps = row.peer.steps if len(row.peer.steps) == 2 else [row.peer.seconds]
        cells += [
            str(row.peer_name),
            " + ".join(f"{step:.2f}" for step in steps) + " s",
            f"{row.peer.peak >> 20:,} MiB",
        ]
        cells.append(f"{row.peer.seconds / row.ours.seconds:.2f}x")
    return "| " + " | ".join([*cells, *[""] * (8 - len(cells))]) + " |"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks", description="Time convlib beside its peers.")
    parser.add_argument("cases", nargs="*", default=["*"], help=f"patterns of: {' '.join(case.name for case in CASES)}")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="for inputs and outputs: up to 50 GB")
    parser.add_argument(
        "--mlx-python", type=Path, default=Path(sys.executable), help="has mlx-lm and mlx-vlm, but no torch"
    )
    parser.add_argument("--scripts", type=Path, help="holds meta_encoder_mlx.py and llm2vec_layer_gguf.py")
    parser.add_argument("--no-peers", action="store_true", help="time convlib and the I/O alone")
    flags = parser.parse_args()
    tools = Tools(flags.mlx_python.absolute(), flags.scripts and flags.scripts.absolute())
    bench = Bench(flags.work.absolute(), tools, not flags.no_peers)
    print(HEAD)
    for case in (case for case in CASES if any(fnmatchcase(case.name, pattern) for pattern in flags.cases)):
        try:
            row = bench.measure(case)
        except Unavailable as reason:
            print(f"{case.name} has no peer: {reason}", file=sys.stderr)
            row = bench.measure(dataclasses.replace(case, peer=None))
        print(line(row), flush=True)


if __name__ == "__main__":
    main()
