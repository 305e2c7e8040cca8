"""Recipes that read what other recipes, or a user's own tasks, make."""

import shutil

import pytest

from convlib.tasks import cli, convert
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import computed, contents, make_project, run
from tests.support.models import llama_config, make_llama, save_checkpoint

EDITED = "model.layers.1.mlp.up_proj.weight"
RECIPES = """
[wide]
source = "model"
target = "safetensors"
dtype = "float32"

[half]
source = "out/wide"
target = "safetensors"
dtype = "float16"
output = "half"

[small]
source = "./half/model.safetensors"
target = "gguf"
quant = ["Q8_0", "F16"]
"""


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_project(tmp_path, RECIPES)
    return make_llama(tmp_path / "model")


def edit(weights, folder):
    weights[EDITED] = -weights[EDITED]
    save_checkpoint(folder / "model", weights, llama_config(torch_dtype="bfloat16"))


def by_hand(folder):
    """The last model of the chain, made by three commands."""
    shutil.rmtree(folder / "by-hand", ignore_errors=True)
    convert("model", "safetensors", dtype="float32", output="by-hand/wide")
    convert("./by-hand/wide", "safetensors", dtype="float16", output="by-hand/half")
    (result,) = convert("by-hand/half/model.safetensors", "gguf", quant="Q8_0", output="by-hand/small")
    return contents(result.output)


def test_a_chain_is_built_cold_and_after_an_edit_only_what_changed(weights, tmp_path, capsys):
    assert cli.run(["build", "small", "--dry-run"]) == 0
    assert "small-q8_0 -> out/small-q8_0: not known until convert:half has run" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()
    assert cli.run(["build", "small"]) == 0
    assert contents(tmp_path / "out/small-q8_0") == by_hand(tmp_path)

    edit(weights, tmp_path)
    with computed() as names:
        assert cli.run(["build", "small-q8_0"]) == 0
    assert names == [EDITED, EDITED, "blk.1.ffn_up.weight"]
    assert contents(tmp_path / "out/small-q8_0") == by_hand(tmp_path)
    capsys.readouterr()
    assert cli.run(["build", "small-q8_0", "--dry-run"]) == 0
    assert " build " not in capsys.readouterr().out


def test_doit_follows_the_chain_and_keeps_overrides_to_the_recipe_named(weights, tmp_path):
    assert "not known until convert:wide has run" in run("doit", "info", "convert:half", status=1)
    run("doit", "convert:small", "quant=Q8_0", "jobs=1")
    assert contents(tmp_path / "out/small-q8_0") == by_hand(tmp_path)
    assert "up-to-date" in run("doit", "info", "convert:half")
    edit(weights, tmp_path)
    assert "R convert:half " in run("doit", "list", "-s")
    run("doit", "clean", "convert:half")
    assert (tmp_path / "out/wide/config.json").exists() and not (tmp_path / "half").exists()


def test_a_fault_in_the_first_recipe_stops_those_after_it(weights, tmp_path, capsys):
    assert cli.run(["build", "half"]) == 0
    before = contents(tmp_path / "half")
    weights[EDITED][0, 0] = float("nan")
    edit(weights, tmp_path)
    assert cli.run(["build", "half", "dtype=bfloat16"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert EDITED in line and contents(tmp_path / "half") == before


def test_a_fault_in_a_later_plan_is_one_line(weights, tmp_path):
    assert "matches nothing" in run("doit", "convert:small", "rules=nothing=Q8_0", status=None)
    assert (tmp_path / "half/config.json").exists()


def test_a_recipe_reads_a_users_target_and_a_users_task_reads_a_recipes_file(weights, tmp_path):
    save_adapter(tmp_path / "trained", lora_pairs({name: array.shape for name, array in weights.items()}))
    recipe = '[tuned]\nsource = "out/wide"\nadapters = "runs/final"\ntarget = "safetensors"\n'
    dodo = (
        "def task_train():\n"
        "    return {'actions': ['mkdir -p runs && cp -r trained runs/final'], 'uptodate': [True],\n"
        "            'targets': ['runs/final/adapter_model.safetensors']}\n"
        "def task_ship():\n"
        "    return {'actions': ['cp %(dependencies)s shipped'], 'file_dep': ['out/tuned/model.safetensors']}\n"
    )
    make_project(tmp_path, RECIPES + recipe, dodo)
    run("doit", "ship")
    (direct,) = convert("model", "safetensors", dtype="float32", adapters="trained", output="direct")
    assert (tmp_path / "shipped").read_bytes() == contents(direct.output)["model.safetensors"]
    assert "out/tuned: up to date" in run("doit", "convert:tuned")


def test_an_imatrix_may_be_a_users_target(weights, tmp_path):
    recipe = '[guided]\nsource = "model"\ntarget = "gguf"\nquant = "Q4_0"\nimatrix = "made.dat"\n'
    make_project(
        tmp_path,
        recipe,
        "def task_measure():\n    return {'actions': ['echo x > made.dat'], 'targets': ['made.dat']}\n",
    )
    assert "The imatrix made.dat is cut short" in run("doit", "convert:guided", status=None)


def test_a_cycle_is_refused_by_name(weights, tmp_path):
    make_project(tmp_path, RECIPES.replace('"model"', '"half"'))
    for words in ("convlib build small", "doit convert:wide"):
        message = run(*words.split(), status=None)
        assert "cycle" in message and "convert:wide needs convert:half" in message + message.partition("cycle: ")[2]
    dodo = "def task_fetch():\n    return {'actions': None, 'targets': ['model'], 'task_dep': ['convert:half']}\n"
    make_project(tmp_path, RECIPES, dodo)
    assert "convert:wide needs fetch" in run("doit", "convert:half", status=None)
    assert not (tmp_path / "out").exists()
