"""Which files are the checkpoint, when a folder holds more than one save."""

import json
import re
import shutil

import numpy as np
import pytest

from convlib.tasks import convert
from tests.support.adapters import load_pretrained, logits
from tests.support.folders import INDEX, SECOND, assert_converts_like, assert_refused, make, put
from tests.support.models import make_llama


@pytest.fixture
def original(tmp_path):
    return make(tmp_path / "original")


def other_weights(tmp_path):
    return (make(tmp_path / "other", seed=1) / "model.safetensors").read_bytes()


@pytest.mark.parametrize("shards", [1, 2])
def test_an_index_whose_shards_are_all_gone_is_passed_over(tmp_path, original, shards):
    source = make(tmp_path / "source", shards=shards, index=False)
    shutil.copy(make(tmp_path / "old", seed=1, shards=3) / INDEX, source)
    assert INDEX in " ".join(assert_converts_like(source, original, tmp_path).notes)


def test_an_index_alone_still_asks_for_its_shards(tmp_path):
    source = make(tmp_path / "source", shards=3)
    for shard in source.glob("*.safetensors"):
        shard.unlink()
    put(source, {"consolidated.safetensors": other_weights(tmp_path)})
    assert_refused(source, "lacks model-00001-of-00003.safetensors.*Download", tmp_path)


def test_the_old_index_of_a_single_file_is_passed_over(tmp_path, original):
    source = put(make(tmp_path / "source"), {INDEX: {"weight_map": {"a.scales": "model.safetensors"}}})
    assert_converts_like(source, original, tmp_path)


@pytest.mark.parametrize("index", [True, False])
def test_a_single_file_beside_shards_is_refused_and_each_can_be_named(tmp_path, original, index):
    source = make(make(tmp_path / "source", seed=1, shards=3, index=index))
    single, sharded = re.findall(rf"{source}/\S+\w", assert_refused(source, "2 sets of weights", tmp_path))
    assert_converts_like(single, original, tmp_path / "a")
    assert_converts_like(sharded, make(tmp_path / "old", seed=1), tmp_path / "b")


def test_any_shard_names_its_whole_set(tmp_path, original):
    assert_converts_like(make(tmp_path / "source", shards=3) / SECOND, original, tmp_path)


@pytest.mark.parametrize(
    "name",
    ["model.fp16", "model.fp16-00001-of-00002", "model (1)", "model_old", "model-backup", "optimizer", "value_head"],
)
def test_what_transformers_would_not_load_is_left_out(tmp_path, original, name):
    source = put(make(tmp_path / "source"), {f"{name}.safetensors": other_weights(tmp_path)})
    assert_converts_like(source, original, tmp_path)


def test_a_variant_converts_when_it_is_the_only_one(tmp_path, original):
    source = put(make(tmp_path / "source", shards=3), ["pytorch_model.bin"])
    put(source, {"model.safetensors.index.fp16.json": (source / INDEX).read_text().replace("model-", "model.fp16-")})
    (source / INDEX).unlink()
    for shard in source.glob("*.safetensors"):
        shard.rename(source / shard.name.replace("model-", "model.fp16-"))
    assert_converts_like(source, original, tmp_path)
    (source / "model.safetensors.index.fp16.json").unlink()
    put(source, {"model.bf16.safetensors": other_weights(tmp_path)})
    assert_refused(source, "is in both.*or name one", tmp_path)


def test_a_stray_file_is_not_taken_for_a_pickled_model(tmp_path):
    files = {"config.json": {}, "pytorch_model.bin": "PK", "value_head.safetensors": other_weights(tmp_path)}
    assert_refused(put(tmp_path / "source", files), "only pickled weights", tmp_path)


def test_the_weights_that_the_config_names_are_those_that_transformers_loads(tmp_path):
    source = tmp_path / "source"
    make_llama(source, np.float32, seed=1)
    (source / "model.safetensors").rename(source / "tuned.safetensors")
    make_llama(source, np.float32, transformers_weights="tuned.safetensors")
    (result,) = convert(source, "safetensors", output=tmp_path / "out")
    assert np.array_equal(logits(load_pretrained(result.output)), logits(load_pretrained(source)))
    assert "transformers_weights" not in json.loads((result.output / "config.json").read_text())
    (source / "tuned.safetensors").unlink()
    assert_refused(source, "lacks tuned.safetensors, which transformers_weights", tmp_path)


@pytest.mark.parametrize("value", ["../original/model.safetensors", 7])
def test_the_config_cannot_lead_out_of_the_folder(tmp_path, original, value):
    assert_refused(make(tmp_path / "source", config={"transformers_weights": value}), "in its folder", tmp_path)


def test_a_config_that_defers_to_another_is_refused(tmp_path):
    source = make(tmp_path / "source", config={"configuration_files": ["config.4.0.0.json"]})
    assert_refused(source, "sends transformers on to .*config.4.0.0.json", tmp_path)


def test_a_training_run_names_the_folders_that_hold_weights(tmp_path):
    make(tmp_path / "run" / "checkpoint-500")
    put(tmp_path / "run", ["training_args.bin", "runs/events.out.tfevents.1"])
    assert_refused(tmp_path / "run", f"has the weights: {tmp_path}/run/checkpoint-500[.]$", tmp_path)
