"""`python -m benchmarks.remote` times builds from a throttled stand-in for the Hub, and on a Dask cluster.

Both run on loopback, so they share this machine's cores with the build.
"""

import os
import shutil
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

from benchmarks import llama
from benchmarks.checkpoints import write_checkpoint
from benchmarks.inputs import prepared
from benchmarks.timing import Timing, read_all, time_commands
from convlib.engine.local import usable_cores
from tests.support.builds import command
from tests.support.hub import StandInHub
from tests.support.remote import Cluster

MLX = ("MLX 4-bit", ["--to", "mlx", "--bits", "4"])
K_QUANT = ("GGUF Q4_K_M", ["--to", "gguf", "--quant", "Q4_K_M"])
# Bytes a second: a gigabit line, and one that converting cannot keep up with.
LINKS = [(MLX, 100e6), (K_QUANT, 100e6), (K_QUANT, 1000e6)]
LATENCY = 0.03


def build(work: Path, source: object, flags: list[str], environment: Mapping[str, str] = {}) -> Timing:
    """A first conversion with compiled kernels: no output, no downloads and nothing remembered."""
    for folder in (work / "output", work / "home", *(work.parent / "cache").glob("*")):
        if folder.name != "kernels":
            shutil.rmtree(folder, ignore_errors=True)
    return time_commands([command("convlib", "convert", source, *flags, "-o", "output")], work, environment)


def local_build(work: Path, source: Path, flags: list[str]) -> Timing:
    """The second of two, since the first compiles."""
    read_all(sorted(source.glob("*.safetensors")))
    return [build(work, source, flags) for _ in range(2)][-1]


def hub_table(work: Path, source: Path, local: Mapping[str, Timing]) -> Iterator[str]:
    yield "| Job | Link | Mode | Download alone | Conversion alone | Together | Over the longer | Peak RSS |"
    yield "|---|--:|---|--:|--:|--:|--:|--:|"
    size = sum(path.stat().st_size for path in source.iterdir())
    with closing(StandInHub()) as hub:
        hub.publish(source)
        hub.latency = LATENCY
        for (job, flags), rate in LINKS:
            hub.rate = rate
            for mode, flag in (("download", []), ("stream", ["--stream"])):
                together = build(work, hub.name, flags + flag, hub.environment(work / "home"))
                alone = size / rate, local[job].seconds
                times = " | ".join(f"{seconds:.1f} s" for seconds in (*alone, together.seconds))
                ratio, peak = together.seconds / max(alone), together.peak >> 20
                yield f"| {job} | {rate / 1e6:,.0f} MB/s | {mode} | {times} | {ratio:.2f}x | {peak} MiB |"


def cluster_table(work: Path, source: Path, local: Timing) -> Iterator[str]:
    yield "| Job | Local threads | Dask, a worker for each core | Over local |"
    yield "|---|--:|--:|--:|"
    job, flags = K_QUANT
    with closing(Cluster(work)) as cluster:
        cluster.add_workers(*(f"core-{number}" for number in range(usable_cores())))
        remote = local_build(work, source, [*flags, "--scheduler", cluster.address])
    yield f"| {job} | {local.seconds:.1f} s | {remote.seconds:.1f} s | {remote.seconds / local.seconds:.2f}x |"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.remote", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="for inputs and outputs: 11 GB")
    parser.add_argument("--layers", type=int, default=8, help="at Llama-3-8B's widths: 0.44 GB each")
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--only", choices=["hub", "cluster"])
    flags = parser.parse_args()
    tokenizer_files = list(prepared(flags.work.absolute(), "tiny").glob("tokenizer*.json"))
    with tempfile.TemporaryDirectory(dir=flags.work) as scratch:
        work = Path(scratch).absolute()
        # Shared with the other benchmarks, for its compiled kernels.
        os.environ["CONVLIB_CACHE"] = str(work.parent / "cache")
        source, config = work / "source", llama.config(num_hidden_layers=flags.layers)
        write_checkpoint(source, config, llama.shapes(config), shards=flags.shards)
        for path in tokenizer_files:
            shutil.copy(path, source)
        local = {job: local_build(work, source, job_flags) for job, job_flags in (MLX, K_QUANT)}
        tables = {"hub": hub_table(work, source, local), "cluster": cluster_table(work, source, local[K_QUANT[0]])}
        for name in [flags.only] if flags.only else tables:
            for line in [*tables[name], ""]:
                print(line, flush=True)


if __name__ == "__main__":
    main()
