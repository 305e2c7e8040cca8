"""WeightStore and Linear against MLX's own loader and quantizer: `python -m benchmarks.runtime [--scale 0.25]`.

The files are in the page cache. Each time is the median of runs that alternate with the peer's.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np

from benchmarks import dflash
from benchmarks.checkpoints import write_file
from convlib import Linear, WeightStore

ROWS = 64


def race(ours: Callable[[], object], peer: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Seconds for each, after one run that is not timed."""
    times: list[list[float]] = [[], []]
    for _ in range(repeats + 1):
        for run, record in zip((ours, peer), times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return statistics.median(times[0][1:]), statistics.median(times[1][1:])


def each_loaded(path: Path, names: list[str], use: Callable[[mx.array], object]) -> None:
    """MLX at its best: the header is parsed once, and each tensor is dropped after use."""
    lazy = dict(mx.load(str(path)))  # type: ignore[arg-type]
    for name in names:
        mx.eval(use(lazy.pop(name)))


def measure(folder: Path, scale: float, repeats: int) -> list[tuple[str, str, float, float]]:
    hidden = max(1, round(4096 * scale / 64)) * 64
    heads = {"num_attention_heads": hidden // 16, "num_key_value_heads": hidden // 64, "head_dim": 16}
    shapes = dflash.shapes(
        dflash.config(num_hidden_layers=2, hidden_size=hidden, intermediate_size=3 * hidden, **heads)
    )
    layers, table = folder / "layers.safetensors", folder / "embedding.safetensors"
    write_file(layers, shapes, lambda _: "BF16")
    write_file(table, {"embedding": (32 * hidden, hidden)}, lambda _: "BF16")
    matrices = [name for name, shape in shapes.items() if len(shape) == 2]
    size = f"{layers.stat().st_size / 1e6:,.0f} MB"

    def get_all() -> None:
        store = WeightStore(layers)
        for name in shapes:
            store.get(name)

    def quantize_all(bits: int) -> None:
        store = WeightStore(layers)
        for name in matrices:
            Linear.load(store, name.removesuffix(".weight"), bits=bits)

    times = race(get_all, lambda: each_loaded(layers, list(shapes), lambda weight: weight), repeats)
    results = [(f"`get`, {len(shapes)} tensors, {size}", "`mx.load`, `mx.eval`", *times)]

    store, rows = WeightStore(table), mx.array(np.random.default_rng(0).integers(32 * hidden, size=ROWS))
    read = store.get("embedding", rows=rows).nbytes
    times = race(
        lambda: store.get("embedding", rows=rows),
        lambda: each_loaded(table, ["embedding"], lambda weight: weight[rows]),
        repeats,
    )
    label = f"{ROWS} rows ({read:,} bytes) of {table.stat().st_size / 1e6:,.0f} MB"
    results.append((f"`get(rows=)`, {label}, reading {store.bytes_read // store.loads:,}", "`mx.load`, index", *times))

    for bits in (4, 8):
        times = race(
            lambda bits=bits: quantize_all(bits),  # type: ignore[misc]
            lambda bits=bits: each_loaded(layers, matrices, lambda weight: mx.quantize(weight, bits=bits)),  # type: ignore[misc]
            repeats,
        )
        results.append((f"`Linear.load(bits={bits})`, {size}", "`mx.load`, `mx.quantize` on the CPU", *times))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of Qwen3-8B's widths; 1 writes 2 GB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="where the generated files go")
    arguments = parser.parse_args()
    mx.set_default_device(mx.cpu)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        results = measure(Path(folder), arguments.scale, arguments.repeats)
    print("| Operation | Peer | convlib, ms | Peer, ms | Times as fast |\n|---|---|--:|--:|--:|")
    for operation, peer, ours, theirs in results:
        print(f"| {operation} | {peer} | {ours * 1e3:,.2f} | {theirs * 1e3:,.2f} | {theirs / ours:,.2f} |")


if __name__ == "__main__":
    main()
