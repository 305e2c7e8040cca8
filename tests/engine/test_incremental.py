"""Only what changed is rebuilt, and the result equals a clean build."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convlib.engine import folder, receipts, staleness
from tests.engine.conftest import Project
from tests.support.builds import computed, contents, flip_bit, rewritten, stamps
from tests.support.models import llama_config, llama_shapes

EDITED = "model.layers.1.mlp.up_proj.weight"


def shard_of(output, name):
    return json.loads((output / "model.safetensors.index.json").read_text())["weight_map"][name]


def test_a_second_build_reads_no_weights_and_writes_nothing(project, settled, monkeypatch):
    project.build()
    before = stamps(project.output)
    monkeypatch.setattr(staleness, "range_digest", None)
    monkeypatch.setattr("convlib.engine.existing.range_digest", None)
    assert project.build().built == []
    assert stamps(project.output) == before


def test_a_touched_source_is_checked_once_and_rewrites_nothing(project, settled, monkeypatch):
    project.build()
    before = stamps(project.output)
    for path in project.source.iterdir():
        os.utime(path, (1, 1))
    assert project.build().built == []
    monkeypatch.setattr(staleness, "range_digest", None)
    assert project.build().built == []
    assert stamps(project.output) == before


def test_a_resharded_source_rewrites_nothing(project):
    project.build()
    project.edit(shards=5)
    assert project.build().built == []


def test_one_edited_tensor_rewrites_one_shard_and_computes_only_itself(project):
    project.build()
    before = stamps(project.output)
    project.edit(EDITED)
    with computed() as names:
        project.build()
    assert names == [EDITED]
    assert rewritten(project.output, before) == ["conversion.json", shard_of(project.output, EDITED)]
    assert contents(project.output) == project.clean_build()


def test_an_edit_that_keeps_size_and_mtime_is_noticed(project, settled):
    project.build()
    shard = next(project.source.glob("model-*"))
    status = shard.stat()
    flip_bit(shard)
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(project.build().built) == 2
    assert contents(project.output) == project.clean_build()


def test_new_shard_boundaries_compute_nothing_and_leave_no_old_shard(project):
    project.build()
    with computed() as names:
        project.build(shard_size="700K")
    assert names == []
    assert contents(project.output) == project.clean_build(shard_size="700K")


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 5000), flip_bit])
def test_a_damaged_output_is_rebuilt_alone(project, damage):
    project.build()
    whole, before, shard = contents(project.output), stamps(project.output), shard_of(project.output, EDITED)
    damage(project.output / shard)
    assert project.build().built == [shard]
    assert rewritten(project.output, before) == [shard]
    assert contents(project.output) == whole


def test_damage_that_kept_its_stamp_is_never_copied_on(project):
    project.build()
    shard = shard_of(project.output, EDITED)
    flip_bit(project.output / shard, 2000)
    path = receipts.receipt_path(project.output, shard)
    status = (project.output / shard).stat()
    stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    receipts.save(path, receipts.Receipt(receipts.load(path).segments, stamp))
    project.build(shard_size="700K")
    assert contents(project.output) == project.clean_build(shard_size="700K")


def test_a_copied_output_is_up_to_date(project):
    project.build()
    shutil.copytree(project.output, project.folder / "copy")
    assert project.build(output=project.folder / "copy").built == []


def test_an_output_without_its_state_is_still_ours(project):
    project.build()
    whole = contents(project.output)
    shutil.rmtree(project.output / ".convlib")
    assert project.build().notes == []
    assert contents(project.output) == whole


def test_forget_computes_everything_again(project):
    project.build()
    folder.forget(project.output)
    with computed() as names:
        assert project.build().notes == []
    assert set(project.weights) <= set(names)


def test_a_receipt_cut_at_any_length_or_with_any_byte_changed_is_a_miss(project):
    project.build()
    path = receipts.receipt_path(project.output, "tokenizer.json")
    text = path.read_bytes()
    assert receipts.load(path)
    for at in range(len(text)):
        for damaged in (text[:at], text[:at] + bytes([text[at] ^ 4]) + text[at + 1 :]):
            path.write_bytes(damaged)
            assert receipts.load(path) is None
    assert project.build().built == ["tokenizer.json"]


@settings(max_examples=10)
@given(st.lists(st.sets(st.sampled_from(sorted(llama_shapes(llama_config()))), max_size=3), min_size=1, max_size=3))
def test_edits_rebuild_exactly_what_depends_on_them(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        project.build()
        for edited in rounds:
            project.edit(*edited)
            with computed() as names:
                built = project.build().built
            assert set(names) == edited
            assert set(built) - {"conversion.json"} == {shard_of(project.output, name) for name in edited}
        assert contents(project.output) == project.clean_build()
