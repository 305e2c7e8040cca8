"""Folders and files as people bring them."""

import json
import os
import shutil

import numpy as np
import pytest

from convlib.engine.provenance import read_provenance
from convlib.errors import ConvlibError
from convlib.sources.location import Location, open_model
from tests.support.folders import INDEX, SECOND, SHAPES, assert_converts_like, assert_refused, make, published, put
from tests.support.models import BF16


def edit_index(folder, changes):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | changes}))


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("layout", [{}, {"shards": 3}, {"shards": 3, "index": False}], ids=str)
def test_every_layout_and_type_converts(tmp_path, dtype, layout):
    source = make(tmp_path / "source", dtype, **layout)
    assert_converts_like(source, source, tmp_path)


def test_one_file_takes_the_config_beside_it_and_no_other_weights(tmp_path):
    original, source = make(tmp_path / "original"), make(tmp_path / "source", seed=1, shards=3)
    shutil.copy(original / "model.safetensors", source / "tuned.safetensors")
    (source / "tax return.pdf").write_text("private")
    result = assert_converts_like(source / "tuned.safetensors", original, tmp_path)
    assert not (result.output / "tax return.pdf").exists()
    assert json.loads((result.output / "config.json").read_text())["model_type"] == "toy"


def test_a_snapshot_of_links_converts_and_is_named_after_its_repository(tmp_path):
    blobs = make(tmp_path / "models--acme--tiny" / "blobs", shards=3)
    snapshot = blobs.parent / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_converts_like(snapshot, blobs, tmp_path)
    origin = open_model(Location(snapshot)).origin
    assert (origin.name, origin.revision, origin.on_hub) == ("acme/tiny", "a" * 40, True)


def test_the_index_decides_and_strays_are_named(tmp_path):
    source = make(make(tmp_path / "source", seed=1, shards=2), shards=3)
    result = assert_converts_like(source, make(tmp_path / "original"), tmp_path)
    assert "model-00001-of-00002.safetensors, model-00002-of-00002.safetensors" in " ".join(result.notes)


def test_two_sets_without_an_index_are_refused(tmp_path):
    source = make(make(tmp_path / "source", seed=1, shards=2, index=False), shards=3, index=False)
    assert_refused(source, r"2 sets of weights.*of-0000.*of-0000", tmp_path)


def test_a_consolidated_copy_is_left_out(tmp_path):
    source = make(tmp_path / "source")
    shutil.copy(make(tmp_path / "other", seed=1) / "model.safetensors", source / "consolidated.safetensors")
    assert_converts_like(source, make(tmp_path / "original"), tmp_path)


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), f"lacks {SECOND}. Download it"),
        (lambda path: path.unlink() or path.symlink_to("gone"), f"{SECOND} is a link to a file that is gone"),
        (lambda path: path.with_name(f"{SECOND}.aria2").touch(), f"{SECOND} is still being downloaded"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), f"{SECOND} is 1 byte shorter.*Download it again"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), f"{SECOND}.*git lfs pull"),
    ],
    ids=["missing", "dangling", "aria2", "short", "pointer"],
)
def test_a_bad_shard_fails_before_any_write(tmp_path, index, damage, message):
    source = make(tmp_path / "source", shards=3, index=index)
    damage(source / SECOND)
    assert_refused(source, message, tmp_path)


def test_a_gap_in_shards_that_count_from_zero_is_noticed(tmp_path):
    source = make(tmp_path / "source", shards=3, index=False)
    for number, shard in enumerate(sorted(source.glob("*.safetensors"))):
        shard.rename(source / f"model-{number:05d}-of-00003.safetensors")
    assert open_model(Location(source)).tensors.keys() == SHAPES.keys()
    (source / SECOND).unlink()
    assert_refused(source, f"lacks {SECOND}", tmp_path)


@pytest.mark.parametrize("path", ["../other/model.safetensors", "sub/../../other/model.safetensors", "/etc", "a\0b"])
def test_an_index_cannot_lead_out_of_the_folder(tmp_path, path):
    make(tmp_path / "other")
    edit_index(make(tmp_path / "source", shards=3), {"d.weight": path})
    assert_refused(tmp_path / "source", f"{INDEX} puts d.weight in .* outside", tmp_path)


def test_an_index_that_promises_more_than_the_shards_hold(tmp_path):
    edit_index(make(tmp_path / "source", shards=3), {"g.weight": SECOND})
    assert_refused(tmp_path / "source", f"puts g.weight in {SECOND}, which does not hold it", tmp_path)


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize("text", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=lambda text: str(text[:4]))
def test_broken_json_is_named(tmp_path, name, text):
    (make(tmp_path / "source", shards=3) / name).write_bytes(text)
    assert_refused(tmp_path / "source", name, tmp_path)


@pytest.mark.parametrize("text", ["{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}'])
def test_an_index_without_a_map_is_named(tmp_path, text):
    (make(tmp_path / "source", shards=3) / INDEX).write_text(text)
    assert_refused(tmp_path / "source", f"{INDEX} has no weight_map", tmp_path)


@pytest.mark.parametrize("name", ["", "pytorch_model.bin"])
def test_pickle_is_not_read(tmp_path, name):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "pytorch_model.bin").write_bytes(b"PK\3\4")
    assert_refused(tmp_path / "source" / name, "only pickled weights.*save_pretrained", tmp_path)


def test_a_bom_crlf_and_an_awkward_path_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    source = make(tmp_path / "mes modèles [1]" / "été", shards=3)
    for name in (INDEX, "config.json"):
        text = json.dumps(json.loads((source / name).read_text()), indent=1)
        (source / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    result = assert_converts_like("~/mes modèles [1]/été/", source, tmp_path)
    assert json.loads((result.output / "config.json").read_bytes().decode())["model_type"] == "toy"


def test_side_files_leave_out_weights_indexes_and_partial_downloads(tmp_path):
    source = make(tmp_path / "source", shards=3)
    kept = ["LICENSE", "additional_chat_templates/tool.jinja", "tokenizer.model"]
    for name in [*kept, ".gitattributes", "pytorch_model.bin.index.json", "x.gguf", "x.part", "onnx/model.txt"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    assert list(open_model(Location(source)).files) == kept


@pytest.mark.parametrize("name", [os.fsdecode(b"mod\xe8le"), "模型" * 42], ids=["latin-1", "cjk"])
def test_any_name_of_a_folder_or_a_file_converts(tmp_path, name):
    original = make(tmp_path / "original")
    source = put(make(tmp_path / name), [name, f"{name[:9]}.d/x"])
    result = assert_converts_like(source, original, tmp_path)
    assert "Left out" in " ".join(result.notes).encode().decode()
    recorded = read_provenance(result.output).recipe.source.name
    assert recorded == name.replace("\udce8", "_")
    named = (source / "model.safetensors").rename(source / f"{name[:60]}.safetensors")
    assert_converts_like(named, original, tmp_path / "one")


def test_what_macos_puts_beside_each_file_is_ignored(tmp_path):
    source = put(make(tmp_path / "source", shards=3), ["vocab.json", "additional_chat_templates/tool.jinja"])
    for path in list(source.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    result = assert_converts_like(source, make(tmp_path / "original"), tmp_path)
    assert (published(result.output), list(result.notes)) == (
        {"vocab.json", "additional_chat_templates/tool.jinja"},
        [],
    )


def test_a_source_that_changes_after_planning_is_not_read(tmp_path):
    model = open_model(Location(make(tmp_path / "source")))
    make(tmp_path / "source", np.float32)
    with pytest.raises(ConvlibError, match="changed while it was being read"):
        model.tensors["a.weight"].numpy()


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("acme/tiny", ("acme/tiny", None, None)),
        ("acme/tiny-1.5B@refs/pr/3", ("acme/tiny-1.5B", "refs/pr/3", None)),
        ("acme/tiny@v1:vae/source", ("acme/tiny", "v1", "vae/source")),
    ],
)
def test_hub_ids(tmp_path, text, parts):
    assert Location.parse(text, tmp_path) == Location(None, *parts)
    assert str(Location(None, *parts)) == text


@pytest.mark.parametrize("text", ["here/model", "./acme/tiny", "a/b/c", "acme/model.safetensors", "tiny"])
def test_what_exists_or_cannot_be_an_id_is_a_path(tmp_path, text):
    (tmp_path / "here" / "model").mkdir(parents=True)
    assert Location.parse(text, tmp_path) == Location(tmp_path / text)
    with pytest.raises(ConvlibError, match=r"does not exist|holds no \.safetensors"):
        open_model(Location.parse(text, tmp_path))
