"""Macs, drives and names."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from convlib import ConvlibError
from convlib.engine import folder, guards
from convlib.engine.local import LocalExecutor
from convlib.tasks import convert
from tests.support.builds import contents, flip_bit, make_project, run
from tests.support.models import BF16, make_llama, save_checkpoint

EDITED = "model.layers.1.mlp.up_proj.weight"


def add_apple_doubles(root):
    for path in [path for path in root.rglob("*") if not path.name.startswith("._")]:
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7" + bytes(4092))


def test_the_files_that_macos_adds_on_exfat_are_ignored(project):
    project.build()
    add_apple_doubles(project.output)
    assert project.build().built == []
    project.edit(EDITED)
    assert project.build().notes == []
    assert not (project.output / ".convlib/kept").exists()
    ours = {name: data for name, data in contents(project.output).items() if not name.startswith("._")}
    assert ours == project.clean_build()
    assert folder.clean(project.output) == []


def after_each_piece(monkeypatch, act, times=1):
    run, calls = LocalExecutor.run, iter(range(times))

    def run_then_act(self, segments, advance):
        digests = run(self, segments, advance)
        if next(calls, None) is not None:
            act()
        return digests

    monkeypatch.setattr(LocalExecutor, "run", run_then_act)


def test_a_build_goes_on_when_only_ctime_moves(project, monkeypatch):
    project.build()
    project.edit(*project.weights)
    expected = project.clean_build()
    paths = [*project.source.iterdir(), *project.output.glob("*.*[ns]")]
    after_each_piece(monkeypatch, lambda: [path.chmod(0o640) for path in paths])
    assert project.build(jobs=1).notes == []
    assert contents(project.output) == expected


@pytest.mark.parametrize("offset", [-1, 20], ids=["weights", "header"])
def test_an_edit_during_the_build_that_restores_mtime_is_not_published(project, monkeypatch, offset):
    shard = max(project.source.glob("model-*"))

    def edit_then_check(files):
        status = shard.stat()
        flip_bit(shard, offset)
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
        check_sources(files)

    from convlib.engine.recheck import check_sources

    monkeypatch.setattr("convlib.engine.output.check_sources", edit_then_check)
    with pytest.raises(ConvlibError, match="changed while it was being read"):
        project.build()
    assert not contents(project.output)


def test_a_source_spelt_in_another_case_is_not_replaced(tmp_path, monkeypatch):
    source, output = tmp_path / "Llama", tmp_path / "llama"
    source.mkdir()
    output.mkdir(exist_ok=True)
    if not source.samefile(output):
        guards.check_apart(output, [source])
        output.rmdir()
        output.symlink_to(source)
    # As exFAT does through FUSE: one folder, with an inode for each spelling.
    monkeypatch.setattr(Path, "samefile", lambda *_: False)
    monkeypatch.setattr(Path, "resolve", lambda path: path)
    with pytest.raises(ConvlibError, match="is or contains the source"):
        guards.check_apart(output, [source])
    assert not list(source.iterdir())


def test_names_that_a_mac_takes_for_one_are_not_planned_together():
    with pytest.raises(ConvlibError, match="twice"):
        guards.check_paths(["README.md", "readme.md"])


def test_the_disk_check_can_be_turned_off(project, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(ConvlibError, match="check_disk"):
        project.build()
    assert project.build(check_disk=False).built


@pytest.mark.parametrize("name", [os.fsdecode(b"mod\xe8le"), "模" * 28, "模" * 85], ids=["Latin-1", "28 CJK", "85 CJK"])
def test_a_folder_of_any_name_converts(tmp_path, name):
    make_llama(tmp_path / "model")
    (tmp_path / "model").rename(tmp_path / name)
    assert "built" in run("convlib", "convert", name, "--to", "gguf", cwd=tmp_path)
    make_project(tmp_path, '[named]\ntarget = "gguf"\n')
    assert "built" in run("doit", "convert:named", f"source={name}", f"output=in/{name}", cwd=tmp_path)
    (result,) = convert(tmp_path / name, "gguf", output=tmp_path / "in" / name)
    assert result.built == []


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -np.nan])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64])
def test_nan_and_infinity_are_refused_but_in_a_mask(tmp_path, dtype, value):
    extremes = np.array([0, -0.0, 65504, -65504], dtype)
    bad = np.array([1, value, -1], dtype)
    source = save_checkpoint(tmp_path / "model", {"norm.weight": extremes, "attn.causal_mask": bad}, {})
    convert(source, "safetensors", output=tmp_path / "out")
    save_checkpoint(source, {"norm.weight": bad}, {})
    with pytest.raises(ConvlibError, match=r"norm\.weight holds NaN or infinity"):
        convert(source, "safetensors", output=tmp_path / "out")
