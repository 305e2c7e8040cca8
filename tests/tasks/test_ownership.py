"""A build replaces only its own earlier self."""

import json
import shutil

import pytest

from convlib import ConvlibError
from convlib.engine import folder
from convlib.tasks import cli, convert
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import computed, contents, flip_bit
from tests.support.models import make_llama


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = make_llama(tmp_path / "runA/final")
    make_llama(tmp_path / "runB/final", seed=1)
    pairs = lora_pairs({name: array.shape for name, array in weights.items()})
    save_adapter(tmp_path / "first", pairs)
    save_adapter(tmp_path / "second", {name: 2 * array for name, array in pairs.items()})
    return tmp_path


def command(words, capsys, status=0):
    assert cli.run(words.split()) == status
    printed = capsys.readouterr()
    return printed.out + printed.err


def test_a_second_quant_joins_the_first(here, capsys):
    command("convert runA/final --to gguf --quant Q8_0 -o repo", capsys)
    first = contents(here / "repo")["final-Q8_0.gguf"]
    assert "Also in the folder: final-Q8_0.gguf" in command("convert runA/final --to gguf --quant F16 -o repo", capsys)
    assert contents(here / "repo")["final-Q8_0.gguf"] == first
    assert "up to date" in command("convert runA/final --to gguf --quant F16 -o repo", capsys)
    command("verify repo", capsys)
    with computed() as names:
        assert convert("runA/final", "gguf", quant="Q8_0", output="repo")[0].built == ["conversion.json"]
    assert names == []
    flip_bit(here / "repo/final-F16.gguf")
    assert "final-F16.gguf is damaged" in command("verify repo", capsys, 1)
    flip_bit(here / "repo/final-F16.gguf")
    folder.clean(here / "repo")
    assert not (here / "repo").exists()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("runA/final --to gguf", "runA/final --to safetensors"),
        ("runA/final --to gguf --quant Q8_0", "runB/final --to gguf --quant Q8_0"),
        ("runA/final --to safetensors", "runB/final --to safetensors"),
        ("runA/final --to safetensors --adapter first", "runA/final --to safetensors --adapter second"),
        ("runA/final --to safetensors --adapter first", "runA/final --to safetensors"),
    ],
)
def test_another_model_or_target_is_refused_until_forced(here, capsys, first, second):
    command(f"convert {first} -o repo", capsys)
    before = contents(here / "repo")
    for flags in ("--dry-run", ""):
        assert "set `force`" in command(f"convert {second} -o repo {flags}", capsys, 1)
    assert contents(here / "repo") == before
    (weights,) = (name for name in before if name.endswith((".gguf", ".safetensors")))
    summary = command(f"convert {second} -o repo --force", capsys)
    assert f"Replaced: {weights}" in summary or f"Removed: {weights}" in summary
    assert "up to date" in command(f"convert {second} -o repo", capsys)


def test_each_file_that_shares_a_folder_stays_its_own_sources(here):
    convert("runA/final", "gguf", quant="Q8_0", output="repo")
    first = contents(here / "repo")["final-Q8_0.gguf"]
    convert("runB/final", "gguf", quant="F16", output="repo")
    for source, quant in (("runB/final", "Q8_0"), ("runA/final", "F16")):
        with pytest.raises(ConvlibError, match="would replace"):
            convert(source, "gguf", quant=quant, output="repo")
    assert contents(here / "repo")["final-Q8_0.gguf"] == first
    assert convert("runA/final", "gguf", quant="Q8_0", adapters="first", output="repo")[0].replaced


def test_two_runs_that_end_in_one_name_are_told_apart(here):
    convert("runA/final", "safetensors")
    with pytest.raises(ConvlibError, match=r"runA/final, which .*runB/final would replace.*`force`"):
        convert("runB/final", "safetensors")


@pytest.mark.parametrize("keys", [{"source": "runB/final"}, {"dtype": "float16"}, {"target": "gguf"}])
def test_a_downloaded_model_stays(here, keys):
    convert("runA/final", "safetensors", output="repo")
    shutil.rmtree(here / "repo/.convlib")
    before = contents(here / "repo")
    for _ in range(2):
        with pytest.raises(ConvlibError, match="holds another safetensors build"):
            convert(**{"source": "runA/final", "target": "safetensors", "output": "repo", **keys})
    assert contents(here / "repo") == before


def test_the_same_source_replaces_its_build_and_names_what_went(here):
    (first,) = convert("runA/final", "safetensors", output="repo", shard_size="500K")
    (second,) = convert("runA/final", "safetensors", output="repo", adapters="first")
    assert second.removed == sorted(name for name in first.built if name.endswith(".safetensors"))
    assert convert("runA/final", "safetensors", output="repo", adapters="first", dtype="float32")[0].replaced == [
        "model.safetensors"
    ]


def test_a_source_that_has_moved_is_still_the_same(here):
    convert("runA/final", "safetensors", output="repo")
    (here / "runA").rename(here / "runC")
    assert convert("runC/final", "safetensors", output="repo")[0].built == []
    assert convert("runC/final", "safetensors", output="repo", dtype="float32")[0].replaced


def test_a_recipe_may_change_its_source_and_another_recipe_may_not_take_its_folder(here, capsys):
    def write(**sources):
        tables = (
            f'[{name}]\nsource = "{source}"\ntarget = "gguf"\noutput = "repo"\n' for name, source in sources.items()
        )
        (here / "recipes.toml").write_text("".join(tables))

    write(mine="runA/final")
    command("build mine", capsys)
    (here / "runB/final").rename(here / "runB/best")
    write(mine="runB/best", other="runA/final")
    assert "Removed: final-BF16.gguf" in command("build mine", capsys)
    (here / "runA/final").rename(here / "runA/best")
    write(other="runA/best")
    assert "set `force`" in command("build other", capsys, 1)
    assert list(json.loads((here / "repo/conversion.json").read_text())["convlib"]["files"]) == ["best-BF16.gguf"]
