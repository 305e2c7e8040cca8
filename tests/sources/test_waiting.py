"""A folder that another program is filling."""

import json
import os
import shutil
import time
from threading import Event

import pytest

from convlib.errors import Cancelled, ConvlibError
from convlib.sources import waiting
from convlib.sources.location import Location, open_model
from convlib.steps import settled
from convlib.tasks import convert
from tests.support.builds import computed, contents
from tests.support.folders import put
from tests.support.models import llama_config, make_llama, save_checkpoint

KEYS = {"target": "safetensors", "dtype": "float32", "shard_size": "450K"}
SHARDS = [f"model-0000{number}-of-00004.safetensors" for number in (1, 2, 3, 4)]
INDEX = "model.safetensors.index.json"


class Download:
    """Files move from `whole` to `folder`. Each step is taken when convlib has looked, and found nothing to do."""

    def __init__(self, root, monkeypatch):
        self.whole, self.folder, self.root = root / "whole" / "llama", root / "llama", root
        self.weights = make_llama(self.whole, shards=4, num_hidden_layers=4)
        self.steps, self.now = [], 0.0
        monkeypatch.setattr(waiting, "time", self)

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 100, "it waits for ever"
        if self.steps:
            self.steps.pop(0)()

    def monotonic(self):
        return self.now

    def time(self):
        return (self.whole / "config.json").stat().st_ctime + self.now

    def bring(self, *names, without=()):
        self.folder.mkdir(exist_ok=True)
        for name in names or set(os.listdir(self.whole)) - set(without):
            shutil.copyfile(self.whole / name, self.folder / name)

    def idle(self, seconds):
        return [lambda: None] * int(seconds / waiting.POLL)

    def assert_converts(self):
        result = convert(self.folder, **KEYS, wait=True, output=self.root / "output")[0]
        assert not self.steps
        assert contents(result.output) == contents(convert(self.whole, **KEYS, output=self.root / "local")[0].output)


@pytest.fixture
def download(tmp_path, monkeypatch):
    return Download(tmp_path, monkeypatch)


def test_a_folder_that_does_not_exist_yet(download, caplog):
    names = [*SHARDS[::-1], INDEX, "config.json", "tokenizer.json", "tokenizer_config.json"]
    download.steps = [lambda name=name: download.bring(name) for name in names]
    download.assert_converts()
    for lacking in ("a .safetensors file", f"config.json, {SHARDS[0]}", "a tokenizer"):
        assert f"for {lacking}" in caplog.text


@pytest.mark.parametrize("late", [SHARDS[0], SHARDS[2], SHARDS[3]])
def test_shards_that_are_there_are_converted_meanwhile_and_only_once(download, late):
    download.bring(without=[late, "tokenizer.json"])
    with computed() as names:
        early = set()

        def let_the_build_catch_up():
            deadline = time.monotonic() + 60
            while len(early) <= len(download.weights) / 3 and time.monotonic() < deadline:
                early.update(download.weights.keys() & list(names))
                time.sleep(0.01)

        download.steps = [let_the_build_catch_up, lambda: download.bring(late, "tokenizer.json")]
        convert(download.folder, **KEYS, wait=True, output=download.root / "output")
    assert len(early) > len(download.weights) / 3
    assert sorted(name for name in names if name in download.weights) == sorted(download.weights)
    download.assert_converts()


def test_the_guess_is_the_real_model_and_cannot_be_read(download):
    download.bring(without=[SHARDS[0], SHARDS[3]])
    guess, real = waiting.await_model(download.folder).guess(), open_model(Location(download.whole))
    assert {n: (t.shape, t.dtype) for n, t in guess.tensors.items()} == {
        n: (t.shape, t.dtype) for n, t in real.tensors.items()
    }
    with pytest.raises(ConvlibError, match="has not arrived"):
        guess.tensors["lm_head.weight"].numpy()


@pytest.mark.parametrize("odd", ["model.layers.3.mlp.down_proj.weight", "projector.weight"])
def test_a_shape_that_is_guessed_wrongly_or_not_at_all_costs_only_time(download, odd):
    weights = download.weights | {odd: download.weights["lm_head.weight"]}
    save_checkpoint(download.whole, weights, llama_config(num_hidden_layers=4), shards=4)
    download.bring(without=[SHARDS[3]])
    download.steps = [lambda: download.bring(SHARDS[3])]
    download.assert_converts()


def half_written(path, data):
    path.write_bytes(data[: len(data) // 2])


def sparse(path, data):
    path.write_bytes(data[:-10_000])
    os.truncate(path, len(data))


def zero_filled(path, data):
    path.write_bytes(data[:50_000] + bytes(60_000) + data[110_000:])


def saved_up_to_a_tensor(path, data):
    start = 8 + int.from_bytes(data[:8], "little")
    ends = sorted(entry["data_offsets"][1] for entry in json.loads(data[8:start]).values() if "shape" in entry)
    path.write_bytes(data[: start + ends[1]].ljust(len(data), b"\0"))


def all_zeros(path, data):
    path.write_bytes(bytes(len(data)))


def pointer(path, data):
    path.write_text("version https://git-lfs.github.com/spec/v1\n")


@pytest.mark.parametrize(
    ("name", "begin"),
    [
        *(
            (SHARDS[1], begin)
            for begin in (half_written, sparse, zero_filled, saved_up_to_a_tensor, all_zeros, pointer)
        ),
        (INDEX, half_written),
        ("config.json", half_written),
        ("tokenizer.json", half_written),
        ("tokenizer.json", pointer),
    ],
)
def test_a_stalled_file_is_waited_for(download, name, begin, caplog):
    download.bring()
    begin(download.folder / name, (download.whole / name).read_bytes())
    download.steps = [*download.idle(20), lambda: download.bring(name)]
    download.assert_converts()
    assert f"for {name}" in caplog.text


@pytest.mark.parametrize("marker", [f"{SHARDS[0]}.aria2", "LICENSE.part", ".cache/huggingface/download/a.incomplete"])
def test_another_programs_marker_is_waited_for(download, marker):
    download.bring()
    (download.folder / marker).parent.mkdir(parents=True, exist_ok=True)
    (download.folder / marker).touch()
    download.steps = [*download.idle(20), (download.folder / marker).unlink]
    download.assert_converts()


def test_a_leftover_marker_holds_nothing_up(download):
    download.bring()
    (download.folder / "old.incomplete").touch()
    os.utime(download.folder / "old.incomplete", (0, 0))
    download.now = 10
    download.assert_converts()
    assert download.now == 10


def test_a_tokenizer_that_comes_well_after_the_weights_is_not_lost(download):
    download.bring(without=["tokenizer.json", "tokenizer_config.json"])
    download.steps = [*download.idle(10), lambda: download.bring("tokenizer.json", "tokenizer_config.json")]
    download.assert_converts()


def test_a_named_shard_is_waited_for_with_its_set(download):
    download.bring("config.json")
    download.steps = [*download.idle(5), lambda: download.bring(SHARDS[0]), *download.idle(5), download.bring]
    assert settled(waiting.await_model(download.folder / SHARDS[0])).tensors.keys() == download.weights.keys()


def test_the_splits_of_a_gguf_model_are_waited_for(download):
    output = convert(download.whole, "gguf", shard_size="1M", output=download.root / "gguf")[0].output
    first, *others = sorted(path.name for path in output.glob("*.gguf"))
    download.whole = put(output, ["config.json"])
    download.bring(first)
    zero_filled(download.folder / others[0], (output / others[0]).read_bytes())
    download.steps = [*download.idle(5), lambda: download.bring(*others[1:], first), *download.idle(5)]
    download.steps.append(lambda: download.bring(others[0]))
    assert len(settled(waiting.await_model(download.folder)).tensors) == len(download.weights)
    assert not download.steps


def test_looking_never_sleeps_and_the_step_can_be_cancelled(download):
    download.bring(without=[SHARDS[2]])
    awaiting, cancelled = waiting.await_model(download.folder), Event()
    (step,) = awaiting.steps
    assert (download.now, step.idle, step.reason()) == (0, True, f"it waits for {SHARDS[2]}")
    assert {file.name: file.producer for file in awaiting.guess().weight_files if file.producer} == {SHARDS[2]: step}
    download.steps = [*download.idle(1), cancelled.set]
    with pytest.raises(Cancelled):
        step.run(cancelled)


@pytest.mark.parametrize("seek_hole", [True, False])
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("model.embed_tokens.weight", slice(70, None)),
        ("lm_head.weight", slice(70, None)),
        ("model.layers.1.mlp.up_proj.weight", slice(None)),
    ],
)
def test_rows_that_really_are_zero_hold_nothing_up(download, monkeypatch, name, rows, seek_hole):
    download.weights[name][rows] = 0
    save_checkpoint(download.whole, download.weights, shards=4)
    download.bring()
    for shard in SHARDS:
        copy_with_holes(download.whole / shard, download.folder / shard)
    if not seek_hole:
        # Such a file system answers EINVAL, as every one does to this.
        monkeypatch.setattr(os, "SEEK_HOLE", 99)
    download.assert_converts()


def copy_with_holes(source, path):
    with source.open("rb") as reader, path.open("wb") as writer:
        while block := reader.read(4096):
            writer.write(block) if any(block) else writer.seek(len(block), os.SEEK_CUR)
        writer.truncate()


def test_what_macos_leaves_beside_each_file_holds_nothing_up(download):
    download.bring()
    for name in [*os.listdir(download.folder), "model.part"]:
        (download.folder / f"._{name}").write_bytes(b"\0\5\26\7")
    download.assert_converts()
    assert download.now < 5


def test_what_waiting_cannot_mend_is_refused_at_once(download):
    download.bring(without=SHARDS)
    (download.folder / INDEX).write_text(json.dumps({"weight_map": {"a": "../x.safetensors"}}))
    with pytest.raises(ConvlibError, match="outside the model's folder"):
        waiting.await_model(download.folder)
