"""Steps, through the worked example of docs/plugins.md."""

import os
import re
import shutil
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import pytest
from safetensors.numpy import load_file

from convlib import ConvlibError, files, plugin
from convlib.cache import cache_folder
from convlib.plugin import Computation, Tensor, constant
from convlib.tasks import cli, convert
from convlib.tensor.stored import file_bytes
from tests.support.builds import ROOT, computed, contents, make_project, run
from tests.support.faults import killed_at
from tests.support.models import llama_config, make_llama, save_checkpoint
from tests.support.oracles import need_module
from tests.support.remote import Cluster

MANUAL = (ROOT / "docs/plugins.md").read_text()
EXAMPLE = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
EDITED = "model.layers.1.mlp.up_proj.weight"
MORE = """
from convlib.plugin import Artifact, Awaiting, Slot, json_artifact


@dataclass(frozen=True, eq=False, repr=False)
class Table(Computation):
    peak: Tensor
    name = "table"
    outputs = {"table": Output((1 << 19,), "F32")}
    working_bytes = 1 << 21

    def compute(self):
        return {"table": np.arange(1 << 19, dtype=np.float32) * self.peak.numpy()}


class Chained(Target):
    def plan(self, model, options):
        table = Table(Peak(cast(model.tensors["lm_head.weight"], "F32"), "head").output("peak"))
        return Plan([Artifact("table.bin", [Slot("table", cast(table.output("table"), "BF16"))])])


class Named(Target):
    def plan(self, model, options):
        step = Peak(cast(model.tensors["lm_head.weight"], "F32"), "head")
        return Awaiting([step], lambda: Plan([json_artifact(f"{step.result('peak')[0]:.4f}.json", {})]))
"""


@pytest.fixture
def weights(tmp_path, monkeypatch):
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(kernels)
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "SETTLE_NS", -1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scaled.py").write_text(EXAMPLE + MORE)
    return make_llama(tmp_path / "model", np.float32)


@pytest.fixture
def ran(monkeypatch):
    names, result_bytes = Counter(), Computation.result_bytes
    monkeypatch.setattr(
        Computation, "result_bytes", lambda self, *rest: names.update([self.name]) or result_bytes(self, *rest)
    )
    return names


def build(target="Scaled", **keys):
    return convert("model", f"scaled.py:{target}", **{"output": "out", **keys})[0]


def test_the_manual_names_all_that_plugins_can_import():
    assert [name for name in plugin.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_a_steps_output_is_an_ordinary_tensor_and_a_finished_build_needs_no_cache(weights, ran, tmp_path):
    built = load_file(build().output / "model.safetensors")
    peak = np.abs(weights[EDITED]).max()
    assert built[f"{EDITED}.peak"] == peak and np.array_equal(built[EDITED], weights[EDITED] / peak)
    assert set(ran.values()) == {1} and len(ran) == 16
    shutil.rmtree(tmp_path / "cache/steps")
    assert build().built == [] and ran.total() == 16


def test_a_step_that_comes_out_the_same_stops_the_rebuild(weights, ran, tmp_path):
    build()
    weights[EDITED] = -weights[EDITED]
    save_checkpoint(tmp_path / "model", weights, llama_config(torch_dtype="float32"))
    with computed() as names:
        build()
    assert names == [EDITED]
    assert contents(tmp_path / "out") == contents(build(output="clean").output)


def test_a_step_reads_another_and_runs_again_only_if_that_gives_something_new(weights, ran, tmp_path):
    table = np.frombuffer(contents(build("Chained").output)["table.bin"], np.uint16)
    assert table[1] == np.abs(weights["lm_head.weight"]).max().astype("bfloat16").view(np.uint16)
    os.utime(tmp_path / "model/model.safetensors")
    assert build("Chained").built == []
    assert ran == {"peak:head": 2, "table": 1}
    largest = max((tmp_path / "cache/steps").iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(largest, 1 << 20)
    assert contents(build("Chained", output="again").output)["table.bin"] == table.tobytes()
    assert ran["table"] == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_build_runs_no_finished_step_again(weights, ran):
    assert killed_at(6, build)
    build()
    assert not ran


def test_a_plan_awaits_a_result_and_a_dry_run_says_so(weights, ran, capsys):
    words = ["convert", "model", "--to", "scaled.py:Named", "-o", "out"]
    assert cli.run([*words, "--dry-run"]) == 0
    assert "not known until peak:head has run" in capsys.readouterr().out and not ran
    name = f"{np.abs(weights['lm_head.weight']).max():.4f}.json"
    assert name in build("Named").built
    assert cli.run([*words, "--dry-run"]) == 0
    assert f"keep   {name}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return 16 * BOX", "return 400 * BOX", r"The step peak:\S+ needs .* Set memory to 721M"),
        ("np.array([max(peaks)], np.float32)", "np.array(peaks, np.float64)", r"gave float64\[1\] for peak"),
        ('"F32"), name)', '"F32"), print)', "holds a builtin_function_or_method, so convlib cannot tell"),
    ],
)
def test_a_faulty_step_gets_one_line(weights, tmp_path, old, new, message):
    (tmp_path / "scaled.py").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(ConvlibError, match=message):
        build()
    assert not contents(tmp_path / "out")


def test_doit_lists_explains_and_cleans_steps(weights, tmp_path):
    make_project(tmp_path, '[scaled]\nsource = "model"\ntarget = "scaled.py:Chained"\n')
    assert "R convert:scaled:peak:head" in run("doit", "list", "--all", "-s")
    assert "- convert:scaled:table" in run("doit", "info", "convert:scaled:table.bin", status=1)
    # Results are kept only for a source that is old enough for its stamp to be trusted.
    while time.time_ns() - (tmp_path / "model/model.safetensors").stat().st_ctime_ns < 2.1e9:
        time.sleep(0.1)
    run("doit", "convert:scaled")
    assert "U convert:scaled:table " in run("doit", "list", "--all", "-s")
    assert "removing its result" in run("doit", "clean", "convert:scaled:table")
    assert len(list(tmp_path.glob("cache/steps/*"))) == 1
    run("doit", "clean", "convert:scaled")
    assert not list(tmp_path.glob("cache/steps/*"))


def test_steps_run_on_a_cluster(weights, ran, tmp_path):
    need_module("distributed")
    with closing(Cluster(tmp_path)) as cluster:
        cluster.add_workers("only")
        remote = [
            contents(build(target, scheduler=cluster.address, output=target).output) for target in ("Scaled", "Chained")
        ]
    assert not ran
    shutil.rmtree(tmp_path / "cache/steps")
    assert remote == [contents(build(target, output=f"local-{target}").output) for target in ("Scaled", "Chained")]


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Tensor):
    parts: list
    table: np.ndarray
    factor: float = field(kw_only=True)


def test_every_field_of_a_plugins_tensor_is_in_its_formula(tmp_path):
    (tmp_path / "bytes").write_bytes(b"ab")
    leaf = plugin.reshape(file_bytes(files.LocalFile.open(tmp_path / "bytes")), (1, 2))
    table = np.zeros(5000)
    first = Mixture((2,), "U8", [{"deep": leaf}], table, factor=1.0)
    others = [
        Mixture((2,), "U8", [{"deep": leaf}], table, factor=2.0),
        Mixture((2,), "U8", [{"deep": leaf}], np.eye(1, 5000, 2500)[0], factor=1.0),
        Mixture((2,), "U8", [{"deep": constant(np.zeros((1, 2), np.uint8))}], table, factor=1.0),
    ]
    assert first.leaves == leaf.leaves
    assert len({tensor.formula for tensor in (first, *others)}) == 4
    assert first.formula == Mixture((2,), "U8", [{"deep": leaf}], table.copy(), factor=1.0).formula
