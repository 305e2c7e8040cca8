"""doit's own commands, on a project with a recipe."""

import os
import shutil
import subprocess

import pytest

from tests.support.builds import command, contents, make_project, rewritten, run, stamps
from tests.support.models import llama_config, make_llama, save_checkpoint

RECIPES = """
[tiny]
source = "model"
bits = [4, 8]
shard_size = "300K"

[far-away]
source = "/nowhere"
target = "safetensors"
"""


@pytest.fixture
def doit(tmp_path):
    make_project(tmp_path, RECIPES)

    def call(*arguments, status=0):
        return run("doit", *arguments, cwd=tmp_path, status=status)

    call.weights = make_llama(tmp_path / "model")
    return call


def test_convert_info_forget_and_clean_tell_the_truth(doit, tmp_path):
    output, edited = tmp_path / "out/tiny-4bit", "model.layers.0.mlp.up_proj.weight"
    assert "it has not been built" in doit("info", "convert:tiny-4bit", status=1)
    assert not (tmp_path / "out").exists()
    printed = doit("convert:tiny")
    assert "out/tiny-4bit: built" in printed and "out/tiny-8bit: built" in printed and "mlx_lm" in printed
    assert "\x1b" not in printed
    assert "up-to-date" in doit("info", "convert:tiny-4bit")
    assert "up-to-date" in doit("info", "convert:tiny")
    assert "up to date" in doit("convert:tiny-4bit")

    doit.weights[edited] = -doit.weights[edited]
    save_checkpoint(tmp_path / "model", doit.weights, llama_config(torch_dtype="bfloat16"))
    assert f"{edited} changed" in doit("info", "convert:tiny-4bit", status=1)
    assert "convert:tiny-4bit, convert:tiny-8bit must run" in doit("info", "convert:tiny", status=1)
    statuses = [
        line.split()[:2] for line in doit("list", "--all", "-s").splitlines() if "convert:tiny-4bit:model-" in line
    ]
    assert sorted(status for status, _ in statuses) == ["R"] + ["U"] * (len(statuses) - 1) and len(statuses) > 1
    before = stamps(output)
    doit("convert:tiny-4bit")
    stale = next(name for status, name in statuses if status == "R")
    assert rewritten(output, before) == ["conversion.json", stale.split(":")[2]]

    whole, before = contents(output), stamps(output)
    doit("forget", "convert:tiny-4bit")
    doit("convert:tiny-4bit")
    assert rewritten(output, before) == sorted(whole) and contents(output) == whole

    shutil.rmtree(tmp_path / "model")
    doit("clean", "--dry-run", "convert:tiny")
    assert contents(output) == whole
    doit("clean", "convert:tiny")
    assert not list((tmp_path / "out").iterdir())
    assert "removing" not in doit("clean", "convert:tiny")


@pytest.mark.parametrize("words", ["doit convert:tiny-4bit", "convlib build tiny-4bit", "doit list"])
def test_a_closed_pipe_stops_nothing(doit, tmp_path, words):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command(*words.split()), cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
    assert (tmp_path / "out/tiny-4bit/config.json").exists() == ("tiny" in words)


def test_every_interface_gives_the_same_bytes(doit, tmp_path):
    doit("convert:tiny", "output=a/{variant}", "memory=1G", "jobs=3")
    run("convlib", "build", "tiny-8bit", "--output", "b", "jobs=1", cwd=tmp_path)
    run("convlib", "convert", "model", "--bits", "8", "--shard-size", "300K", "-o", "c", cwd=tmp_path)
    assert contents(tmp_path / "a/8bit") == contents(tmp_path / "b") == contents(tmp_path / "c")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert:tiny-4bti"], "Did you mean 'tiny-4bit'"),
        (["convrt:tiny"], "Did you mean 'convert:tiny'"),
        (["info", "convert:tiny-4bit:nothing"], "Unknown task"),
        (["convert:tiny", "bitz=4"], "Did you mean 'bits'"),
        (["convert:tiny", "output=same"], "would both go to"),
        (["convert:far-away"], "/nowhere does not exist"),
        (["convert:tiny", "memory=256M"], "at least 384M"),
        (["info", "convert:tiny-4*"], "takes no wildcard"),
        (["tiny"], "Choose from: convert:tiny, convert:far-away."),
        (["tiny*"], "Unknown task"),
        (["convert:tiny", "--dry-run"], "convlib build NAME --dry-run"),
        (["ignore", "convert:tiny-4bit"], "does not apply"),
        ([], "Name a task"),
    ],
)
def test_a_mistake_gets_one_line(doit, tmp_path, arguments, message):
    assert message in doit(*arguments, status=None)
    assert not (tmp_path / "out").exists()


def test_an_empty_recipe_file_is_named(doit, tmp_path):
    (tmp_path / "recipes.toml").write_text("")
    assert "recipes.toml has no recipe yet" in doit("convert:tiny", status=None)


def test_a_failing_task_gets_one_line(doit, tmp_path):
    doit.weights["lm_head.weight"][3, 5] = float("nan")
    save_checkpoint(tmp_path / "model", doit.weights)
    assert "lm_head" in doit("convert:tiny", status=None).splitlines()[-1]


def test_a_users_task_can_depend_on_a_recipe(doit, tmp_path):
    (tmp_path / "dodo.py").write_text(
        "from doit import get_var\n"
        "def task_ship():\n"
        "    copy = 'cp out/tiny-4bit/config.json ' + get_var('where', 'shipped')\n"
        "    return {'actions': [copy], 'task_dep': ['convert:tiny-4bit']}\n"
        "def task_other():\n"
        "    return {'actions': None, 'task_dep': ['convert:far-away']}\n"
    )
    doit("ship", "where=copy.json", "jobs=1")
    assert (tmp_path / "copy.json").read_bytes() == (tmp_path / "out/tiny-4bit/config.json").read_bytes()
    assert not (tmp_path / "out/tiny-8bit").exists()


def test_inspect_and_verify_are_tasks(doit, tmp_path):
    assert "llama" in doit("inspect:tiny").lower()
    doit("convert:tiny-4bit")
    doit("verify:tiny-4bit")
    (tmp_path / "out/tiny-4bit/tokenizer.json").unlink()
    assert "tokenizer.json" in doit("verify:tiny-4bit", status=1)
