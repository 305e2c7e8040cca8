"""What is refused before any write, and what becomes of files that are not ours."""

import shutil
from types import SimpleNamespace

import pytest

from convlib import ConvlibError
from convlib.engine import folder
from tests.support.builds import contents


@pytest.mark.parametrize("name", ["config.json", "model-00009-of-00009.safetensors"])
def test_a_file_that_is_not_ours_is_replaced_only_by_force(project, name):
    project.output.mkdir()
    (project.output / name).write_text("mine")
    with pytest.raises(ConvlibError, match=f"{name}, which convlib did not write"):
        project.build()
    assert [path.name for path in project.output.iterdir()] == [name]
    project.build(force=True)
    assert contents(project.output) == project.clean_build()


def test_unrelated_files_outlast_building_and_cleaning(project):
    project.output.mkdir()
    (project.output / "notes.txt").write_text("mine")
    project.build()
    folder.clean(project.output)
    assert [path.name for path in project.output.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("text", ['{"mine": 1}', "x" * 100_000])
def test_an_edit_to_one_of_our_files_is_kept_aside(project, text):
    project.build()
    (project.output / "config.json").write_text(text)
    (note,) = project.build().notes
    assert "config.json had changed" in note
    assert (project.output / ".convlib/kept/config.json.1").read_text() == text
    assert contents(project.output) == project.clean_build()
    folder.clean(project.output)
    assert (project.output / ".convlib/kept/config.json.1").exists()


@pytest.mark.parametrize("output", ["source", ".", "link"])
def test_an_output_that_is_or_contains_the_source_is_refused_even_by_force(project, output):
    (project.folder / "link").symlink_to(project.source)
    before = contents(project.source)
    with pytest.raises(ConvlibError, match="is or contains the source"):
        project.build(output=project.folder / output, force=True)
    assert contents(project.source) == before


def test_an_output_that_holds_what_the_source_links_to_is_refused(project):
    project.output.mkdir()
    shard = next(project.source.glob("model-*"))
    shard.symlink_to(shutil.move(shard, project.output))
    with pytest.raises(ConvlibError, match="is or contains the source"):
        project.build(force=True)


def test_too_little_disk_is_refused_with_the_size_needed(project, monkeypatch):
    size = sum(len(data) for name, data in project.clean_build().items() if name != "conversion.json")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    with pytest.raises(ConvlibError, match=f"needs {size:,} bytes"):
        project.build()
    assert not project.output.exists()


def test_a_second_run_is_refused_while_the_first_holds_the_folder(project):
    project.build()
    with folder.locked(project.output), pytest.raises(ConvlibError, match="Another run is building"):
        project.build(dtype="float16")
    assert project.build().built == []


def test_a_conversion_json_cannot_claim_files_outside_its_folder(project):
    project.build()
    shutil.rmtree(project.output / ".convlib")
    path = project.output / "conversion.json"
    path.write_text(path.read_text().replace('"tokenizer.json": {', '"../source/tokenizer.json": {'))
    folder.clean(project.output)
    assert (project.source / "tokenizer.json").exists()
