"""`python -m benchmarks.ladder [PRESET...]` times convlib against llama-quantize, each from the same BF16 GGUF."""

import json
import os
import shutil
import sys
import time
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import llama
from benchmarks.checkpoints import write_checkpoint
from benchmarks.inputs import SMOLLM
from benchmarks.timing import Command, Timing, read_all, time_commands
from convlib.files import SETTLE_NS
from convlib.passes.quantize.ggml_presets import LARGE_FORMS, PRESETS
from convlib.tasks import convert

LADDER = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S"),
    *("Q4_0", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
ROWS = [*(name for name in PRESETS if ("_K" in name or "IQ" in name) and name not in LARGE_FORMS), "LADDER"]
PER_INSTALLATION = ("kernels", "codebooks", "ggml-types")
# Millions of weights in eight layers, which is enough for every type of a mix to occur.
WARM_UP = 32
AVX2 = {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2"}
HEAD = """| Preset | imatrix | Weights | convlib | Peak RSS | llama-quantize | Its RSS | Speed-up |
|---|---|--:|--:|--:|--:|--:|--:|"""


def llama_of(millions: int) -> dict[str, Any]:
    """A model of about that many weights, with Llama-3-8B's share of them in each role."""
    hidden = next((width for width in (4096, 2048, 1024) if 8 * 15 * width**2 <= 1.05e6 * millions), 512)
    layers = max(round(1e6 * millions / (15 * hidden**2)), 1)
    widths = {"hidden_size": hidden, "intermediate_size": 7 * hidden // 2, "head_dim": hidden // 32}
    return llama.config(**widths, num_hidden_layers=layers, vocab_size=hidden * layers)


def write_model(folder: Path, config: Mapping[str, Any]) -> None:
    """`model.gguf` in BF16, and an `imatrix.gguf` for it."""
    source = folder / "source"
    write_checkpoint(source, config, llama.shapes(dict(config)))
    tokenizer = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer.json")).read_bytes())
    model = tokenizer["model"]
    model["vocab"] = {token: id for token, id in model["vocab"].items() if id < config["vocab_size"]}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair).replace(" ", "") in model["vocab"]]
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(hf_hub_download(SMOLLM, "tokenizer_config.json"), source / "tokenizer_config.json")
    convert(source, "gguf", output=source / "out", file_name="model.gguf")
    (source / "out" / "model.gguf").rename(folder / "model.gguf")
    shutil.rmtree(source)
    _write_imatrix(folder)


def _write_imatrix(folder: Path) -> None:
    writer, random = gguf.GGUFWriter(folder / "imatrix.gguf", "none"), np.random.default_rng(0)
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["generated"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in gguf.GGUFReader(folder / "model.gguf").tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            writer.add_tensor(f"{tensor.name}.in_sum2", random.lognormal(0, 1, (1, tensor.shape[0])).astype("f4"))
            writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Ladder:
    """Times both programs on models of given sizes. Each of llama-quantize's runs serves every row that needs it."""

    def __init__(self, work: Path, runs: int, environment: Mapping[str, str]) -> None:
        self._work, self._runs = work, runs
        self._environment = {"CONVLIB_CACHE": str(work / "cache"), **environment}
        self._peer_timings: dict[tuple[str, int, bool], Timing] = {}

    def ours(self, presets: Sequence[str], millions: int, guided: bool) -> Timing:
        """The median run, with the kernels compiled beforehand on a small model."""
        command: Command = [Path(sys.executable).with_name("convlib"), "convert", "--to=gguf", "--memory=512M"]
        command = [*command, f"--quant={','.join(presets)}", "--output=out/{variant}"]
        self._time(command, WARM_UP, guided, ["--source"])
        timings = [self._time(command, millions, guided, ["--source"]) for _ in range(self._runs)]
        return sorted(timings, key=lambda timing: timing.seconds)[self._runs // 2]

    def theirs(self, presets: Sequence[str], millions: int, guided: bool) -> Timing:
        """The sum of a run for each preset."""
        timings = []
        for preset in presets:
            if (key := (preset, millions, guided)) not in self._peer_timings:
                rest = ["out.gguf", preset, os.cpu_count()]
                self._peer_timings[key] = self._time(["llama-quantize"], millions, guided, [], rest)
            timings.append(self._peer_timings[key])
        return Timing(sum(timing.seconds for timing in timings), max(timing.peak for timing in timings))

    def _time(self, command: Command, millions: int, guided: bool, before: Command, after: Command = ()) -> Timing:
        folder, scratch = self._model(millions), self._work / "run"
        imatrix = ["--imatrix", folder / "imatrix.gguf"] if guided else []
        # Nothing that the cache knows of a model outlasts a run.
        for kept in (self._work / "cache").glob("*"):
            if kept.name not in PER_INSTALLATION:
                shutil.rmtree(kept)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        read_all([folder / "model.gguf"])
        whole = [*command, *imatrix, *before, folder / "model.gguf", *after]
        timing = time_commands([whole], scratch, self._environment)
        shutil.rmtree(scratch)
        return timing

    def _model(self, millions: int) -> Path:
        folder = self._work / "inputs" / f"ladder-{millions}"
        if not (folder / "imatrix.gguf").exists():
            shutil.rmtree(folder, ignore_errors=True)
            write_model(folder, llama_of(millions))
            # A download is rarely seconds old, and convlib checks such a file twice.
            time.sleep(SETTLE_NS / 1e9)
        return folder


def line(name: str, guided: bool, millions: int, ours: Timing, theirs: Timing) -> str:
    weights = sum(np.prod(shape) for shape in llama.shapes(llama_of(millions)).values())
    cells = [name, "yes" if guided else "no", f"{weights / 1e6:,.0f} M"]
    for timing in ours, theirs:
        cells += f"{timing.seconds:.2f} s", f"{timing.peak >> 20:,} MiB"
    return "| " + " | ".join([*cells, f"{theirs.seconds / ours.seconds:.1f}x"]) + " |"


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.ladder", description="Time convlib beside llama-quantize.")
    parser.add_argument("rows", nargs="*", default=["*"], metavar="PRESET", help=f"patterns of: {' '.join(ROWS)}")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="for inputs and outputs")
    parser.add_argument("--weights", type=int, default=500, help="millions, for the K presets, IQ4_XS and the ladder")
    parser.add_argument("--slow-weights", type=int, default=64, help="millions, for the other IQ presets")
    parser.add_argument("--runs", type=int, default=1, help="of convlib, of which the median counts")
    parser.add_argument("--avx2", action="store_true", help="compile convlib's kernels without AVX-512")
    flags = parser.parse_args()
    ladder = Ladder(flags.work.absolute(), flags.runs, AVX2 if flags.avx2 else {})
    print(HEAD)
    for name in (name for name in ROWS if any(fnmatchcase(name, pattern.upper()) for pattern in flags.rows)):
        presets = LADDER if name == "LADDER" else (name,)
        millions = flags.slow_weights if name.startswith("IQ") and name not in LADDER else flags.weights
        only_guided = any(PRESETS[preset].needs_imatrix for preset in presets)
        for guided in (True,) if only_guided else (False, True):
            timings = ladder.ours(presets, millions, guided), ladder.theirs(presets, millions, guided)
            print(line(name, guided, millions, *timings), flush=True)


if __name__ == "__main__":
    main()
