"""The child process: how often it runs, what it may touch, and what it refuses."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest

from convlib import ConvlibError
from convlib.tasks import convert
from convlib.tasks.targets.mlx import tracing
from convlib.tasks.targets.mlx.loading import load
from convlib.tensor.stored import Constant
from tests.support.models import (
    BF16,
    llama_config,
    llama_shapes,
    load_weights,
    make_llama,
    random_weights,
    save_checkpoint,
)
from tests.support.oracles import need_module


@pytest.fixture
def requests(monkeypatch):
    """What children were asked. Each test has traces of its own, but shares the compiled kernels."""
    asked, run_child, installed = [], tracing._run_child, tracing._installed() | {"test": uuid.uuid4().hex}
    monkeypatch.setattr(tracing, "_installed", lambda: installed)
    monkeypatch.setattr(tracing, "_run_child", lambda *arguments: asked.append(arguments[0]) or run_child(*arguments))
    return asked


def test_one_trace_serves_every_variant_rule_and_set_of_weights(tmp_path, requests):
    make_llama(tmp_path / "first")
    make_llama(tmp_path / "second", seed=1, shards=3)
    convert(tmp_path / "first", output=tmp_path / "{variant}", bits=[4, 8])
    convert(tmp_path / "second", output=tmp_path / "out", mode="mxfp8", rules=["lm_head=keep"])
    assert len(requests) == 1
    assert str(tmp_path) not in requests[0].decode()
    make_llama(tmp_path / "first", vocab_size=384)
    convert(tmp_path / "first", output=tmp_path / "4bit", bits=4)
    assert len(requests) == 2


@pytest.fixture
def editable_llama(tmp_path, monkeypatch):
    """llama.py in a copy of mlx-lm, which children import in place of the installed one."""
    copy = tmp_path / "editable" / "mlx_lm"
    shutil.copytree(Path(find_spec("mlx_lm").origin).parent, copy)
    monkeypatch.setenv("PYTHONPATH", str(copy.parent), prepend=os.pathsep)
    return copy / "models" / "llama.py"


def test_an_edited_model_file_is_traced_again(llama, tmp_path, requests, editable_llama):
    convert(llama, output=tmp_path / "out", bits=4)
    assert "lm_head.scales" in load_weights(tmp_path / "out")
    with editable_llama.open("a") as file:
        file.write("Model.quant_predicate = lambda self, path, module: path != 'lm_head'\n")
    convert(llama, output=tmp_path / "out", bits=4)
    assert "lm_head.scales" not in load_weights(tmp_path / "out")


CAUTIOUS_LOADER = """
import transformers
logger = transformers.logging.get_logger(__name__)

def sanitize(self, weights):
    try:
        {use}
    except Exception:
        pass
    return weights

Model.sanitize = sanitize
"""


@pytest.mark.parametrize(
    "use", ["transformers.AutoConfig.for_model('llama')", "list(transformers.CONFIG_MAPPING)", "bool(logger.level)"]
)
def test_a_loader_that_uses_a_stand_in_is_refused(llama, tmp_path, requests, editable_llama, use):
    with editable_llama.open("a") as file:
        file.write(CAUTIOUS_LOADER.format(use=use))
    with pytest.raises(ConvlibError, match=r"its loader needs transformers\.\w+"):
        convert(llama, output=tmp_path / "out")


IMPORT_EVERY_ARCHITECTURE = """
import importlib, pkgutil
from convlib.tracer.imports import lighten_imports
lighten_imports()
for package in ("mlx_lm.models", "mlx_vlm.models"):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, package + "."):
        if module.name != "mlx_lm.models.olmo":  # It needs a package of its own.
            print(importlib.import_module(module.name).__name__)
"""


def test_every_architecture_imports_with_the_stand_ins():
    need_module("mlx_vlm")
    child = subprocess.run([sys.executable, "-c", IMPORT_EVERY_ARCHITECTURE], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert {"mlx_lm.models.llama", "mlx_vlm.models.florence2"} <= set(child.stdout.split())


@pytest.mark.parametrize("loader", ["mlx-lm", "mlx-vlm"])
def test_the_child_imports_no_heavy_library(llama, tmp_path, requests, loader):
    convert(llama, output=tmp_path / "out", loader=loader)
    command = [sys.executable, "-X", "importtime", "-m", "convlib.tracer"]
    child = subprocess.run(command, input=requests[0].decode(), capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in child.stderr.splitlines()}
    assert json.loads(child.stdout)["trace"] and "mlx.nn" in imported
    assert not imported & {"transformers.utils", "torch._C", "huggingface_hub.constants", "numba"}


def test_missing_extra_and_misshapen_tensors_are_listed_together(tmp_path):
    shapes = llama_shapes(llama_config()) | {"model.surplus.weight": (3,), "model.norm.weight": (127,)}
    del shapes["model.layers.1.mlp.up_proj.weight"]
    source = save_checkpoint(tmp_path / "source", random_weights(shapes), llama_config())
    with pytest.raises(ConvlibError) as refusal:
        convert(source, output=tmp_path / "out", bits=4)
    assert (
        "1 missing: model.layers.1.mlp.up_proj.weight; 1 extra: model.surplus.weight; "
        "1 misshapen: model.norm.weight ([127] for [128])"
    ) in str(refusal.value)
    assert not list(tmp_path.glob("out/**/*safetensors*"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        (llama_config(model_type=None), "has no model_type"),
        (llama_config(model_type=7), "model_type in config.json must be text"),
        (llama_config(model_type="lama"), "the architecture 'lama'"),
        (llama_config(model_type="base"), "mlx-lm cannot load this base"),
        (llama_config(hidden_size="wide"), "mlx-lm cannot load this llama: its loader fails"),
        ({"model_type": "llama"}, "missing .*'hidden_size'"),
        (llama_config(num_hidden_layers=10**9), "1,000,000,000 layers for 21 tensors"),
    ],
)
def test_a_bad_config_is_one_line(tmp_path, config, message):
    source = save_checkpoint(tmp_path / "source", random_weights(llama_shapes(llama_config())), config)
    with pytest.raises(ConvlibError, match=message) as refusal:
        convert(source, output=tmp_path / "out", bits=4)
    assert "\n" not in str(refusal.value)


def test_integer_weights_without_scales_are_refused():
    shapes = llama_shapes(llama_config())
    tensors = {name: Constant(shape, "I8" if "lm_head" in name else "BF16", b"") for name, shape in shapes.items()}
    with pytest.raises(ConvlibError, match=r"lm_head\.weight is I8"):
        load(llama_config(), tensors)


def test_no_code_of_the_source_runs(tmp_path, monkeypatch):
    source, config = tmp_path / "source", llama_config(vocab_size=448)
    weights = random_weights(llama_shapes(config), BF16)
    save_checkpoint(source, weights, config | {"model_file": "mlx_lm.py"})
    (source / "mlx_lm.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(source)
    with pytest.raises(ConvlibError, match="runs no code from a source"):
        convert(source, output=tmp_path / "out")
    save_checkpoint(source, weights, config | {"auto_map": {"AutoConfig": "mlx_lm.Config"}, "name": str(tmp_path)})
    convert(source, output=tmp_path / "out")
    assert not (source / "ran").exists()


@pytest.mark.parametrize("config", [llama_config(vision_config={"patch_size": 14}), llama_config(model_type="smolvlm")])
def test_without_mlx_vlm_the_error_gives_the_install_command(tmp_path, monkeypatch, config):
    installed = {name: stamps for name, stamps in tracing._installed().items() if name != "mlx-vlm"}
    monkeypatch.setattr(tracing, "_installed", lambda: installed)
    source = save_checkpoint(tmp_path / "source", random_weights(llama_shapes(config)), config)
    with pytest.raises(ConvlibError, match=r"pip install '\.\[vlm\]'"):
        convert(source, output=tmp_path / "out")
