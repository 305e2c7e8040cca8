"""Kills, a full disk and bad weights lose nothing, and never leave a mix."""

import shutil
from itertools import count

import numpy as np
import pytest

from convlib import ConvlibError
from convlib.engine.local import LocalExecutor
from tests.support.builds import computed, contents, flip_bit
from tests.support.faults import disk_full_from, killed_at
from tests.support.models import BF16

EDITS = ("model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def rebuilds(project, **keys):
    """Yields once for each step, with the old build in place and the source edited."""
    project.build()
    old = contents(project.output)
    shutil.copytree(project.output, project.folder / "old")
    project.edit(*EDITS)
    new = project.clean_build(**keys)
    for step in count():
        shutil.rmtree(project.output)
        shutil.copytree(project.folder / "old", project.output)
        yield step, old, new


@pytest.mark.parametrize("keys", [{}, {"shard_size": "1G"}], ids=["same shards", "other shards"])
def test_a_rebuild_killed_at_each_step_is_whole_or_unloadable_and_resumes(project, keys):
    unloadable = 0
    for step, old, new in rebuilds(project, **keys):
        killed = killed_at(step, lambda: project.build(**keys, jobs=1))
        left = contents(project.output)
        assert left in (old, new) or "config.json" not in left, step
        unloadable += "config.json" not in left
        assert project.build(**keys).notes == []
        assert contents(project.output) == new, step
        if not killed:
            break
    assert unloadable and step > 30


def test_a_first_build_killed_at_each_step_redoes_only_what_was_in_flight(project):
    clean, redone = project.clean_build(), []
    for step in count(0, 3):
        shutil.rmtree(project.output, ignore_errors=True)
        killed = killed_at(step, project.build)
        left = contents(project.output)
        assert left == clean or "config.json" not in left
        finished = len(list(project.output.glob(".convlib/staged/*.json")))
        with computed() as names:
            project.build()
        assert contents(project.output) == clean
        redone.append((finished, len(names)))
        if not killed:
            break
    pieces = len(clean) - 1
    assert all(names == 0 for finished, names in redone if finished >= pieces)
    assert any(0 < names < len(project.weights) for _, names in redone)


def test_a_full_disk_at_each_step_leaves_a_whole_build(project):
    for step, old, new in rebuilds(project):
        try:
            with disk_full_from(step):
                project.build()
            break
        except ConvlibError as error:
            assert "No space left" in str(error)
        assert contents(project.output) in (old, new), step
        project.build()
        assert contents(project.output) == new
    assert step > 10
    assert contents(project.output) == new


def test_a_damaged_staged_piece_is_built_again(project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("convlib.engine.output.publish", lambda *_: 1 / 0)
        project.build()
    flip_bit(max(project.output.glob(".convlib/staged/*.part"), key=lambda path: path.stat().st_size))
    with computed() as names:
        project.build()
    assert len(names) == 1
    assert contents(project.output) == project.clean_build()


def test_a_bad_value_names_its_tensor_and_keeps_the_old_build_and_finished_work(project):
    project.build()
    old, name = contents(project.output), "model.norm.weight"
    good = project.weights[name]
    project.weights[name] = np.full(good.shape, 1e30, BF16)
    project.edit()
    with pytest.raises(ConvlibError, match=f"{name} holds a value too large for float16"):
        project.build(dtype="float16", jobs=1, shard_size="50K")
    assert contents(project.output) == old
    project.weights[name] = good
    project.edit()
    with computed() as names:
        project.build(dtype="float16", shard_size="50K")
    assert name in names and len(names) < len(project.weights)


def test_a_source_that_changes_during_the_build_is_not_published(project, monkeypatch):
    project.build()
    old = contents(project.output)
    project.edit(*EDITS)
    run = LocalExecutor.run

    def run_then_edit(self, writes, advance):
        written = run(self, writes, advance)
        flip_bit(project.source / "tokenizer.json")
        return written

    monkeypatch.setattr(LocalExecutor, "run", run_then_edit)
    with pytest.raises(ConvlibError, match=r"tokenizer\.json changed while"):
        project.build()
    assert contents(project.output) == old
