"""Running one case: ours, the peer and the I/O alone, from the same state."""

import json
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.inputs import prepared
from benchmarks.peers import Tools
from benchmarks.timing import Command, Timing, evict, io_only, read_all, time_commands
from convlib.sources.folder import read_local

ROOT = Path(__file__).parents[1]
# A run of this many seconds is timed once, and a shorter one three times.
SLOW = 10


@dataclass(frozen=True)
class Row:
    title: str
    ours: Timing
    io_only: float | None
    peer_name: str | None
    peer: Timing | None


class Bench:
    def __init__(self, work: Path, tools: Tools, with_peers: bool) -> None:
        self._work, self._tools, self._with_peers = work, tools, with_peers
        self._scratch, self._cache = work / "run", work / "cache"
        self._peer_timings: dict[str, Timing] = {}

    def measure(self, case: Case) -> Row:
        given = {key: prepared(self._work, name) for key, name in case.inputs.items()}
        files = [path for folder in given.values() for path in sorted(folder.glob("*.safetensors"))]
        steps = case.peer.steps(self._tools, given) if case.peer and self._with_peers else None

        def afresh() -> None:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
            if case.through != "inspect":
                (evict if case.state == "cold" else read_all)(files)

        # Untimed, to compile the kernels.
        afresh()
        self._time_ours(case, given)
        ours = _median(afresh, lambda: self._time_ours(case, given))
        written = sum(path.stat().st_size for path in self._scratch.glob("out/**/*") if path.is_file())
        alone = None
        if case.through != "inspect" and case.state not in ("nothing to do", "one layer"):
            alone = _median(afresh, lambda: Timing(io_only(files, written, self._scratch / "io"), 0)).seconds
        if steps and (key := repr((steps, case.state == "cold"))) not in self._peer_timings:
            self._peer_timings[key] = _median(afresh, lambda: time_commands(steps, self._scratch, {}))
        shutil.rmtree(self._scratch)
        peer = (case.peer.name, self._peer_timings[key]) if case.peer and steps else (None, None)
        return Row(case.title, ours, alone, *peer)

    def _time_ours(self, case: Case, given: Mapping[str, Path]) -> Timing:
        # Only compiled kernels outlast a run, so each is a model's first conversion.
        for kind in self._cache.glob("*"):
            if kind.name != "kernels" or case.state == "just installed":
                shutil.rmtree(kind)
        if case.state == "one layer":
            given = {**given, "adapters": Path(shutil.copytree(given["adapters"], self._scratch / "adapter"))}
        keys = {"target": "mlx", **{key: str(path) for key, path in given.items()}, **case.keys}
        command = self._command(case.through, keys | {"output": "out/{variant}", "memory": "512M"})
        environment = {"CONVLIB_CACHE": str(self._cache)}
        if case.state in ("nothing to do", "one layer"):
            time_commands([command], self._scratch, environment)
        if case.state == "one layer":
            _change_one_layer(given["adapters"])
        return time_commands([command], self._scratch, environment)

    def _command(self, through: str, keys: dict[str, Any]) -> Command:
        programs = Path(sys.executable).parent
        if through == "inspect":
            return [programs / "convlib", "inspect", keys["source"]]
        if through == "python":
            return [sys.executable, "-c", f"from convlib.tasks import convert; convert(**{keys!r})"]
        if through == "doit":
            for name in ("pyproject.toml", "dodo.py"):
                shutil.copy(ROOT / name, self._scratch)
            lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
            (self._scratch / "recipes.toml").write_text("[case]\n" + "".join(lines))
            return [programs / "doit", "convert:case"]
        return [programs / "convlib", "convert", *(f"--{key.replace('_', '-')}={value}" for key, value in keys.items())]


def _median(prepare: Callable[[], None], run: Callable[[], Timing]) -> Timing:
    timings: list[Timing] = []
    while len(timings) < (3 if timings and timings[0].seconds < SLOW else 1):
        prepare()
        timings.append(run())
    middle = sorted(timings, key=lambda each: each.seconds)[len(timings) // 2]
    return replace(middle, peak=max(each.peak for each in timings))


def _change_one_layer(adapter: Path) -> None:
    layer = [tensor for name, tensor in read_local(adapter).tensors.items() if ".layers.3." in name]
    changed = {tensor.leaves[0].offset: tensor.numpy()[::-1].tobytes() for tensor in layer}
    with (adapter / "adapter_model.safetensors").open("r+b") as file:
        for offset, data in changed.items():
            file.seek(offset)
            file.write(data)
