"""A model, an adapter and a GGUF file are never taken for one another."""

import re

import pytest
from safetensors.numpy import save_file

from convlib.errors import ConvlibError
from convlib.sources.location import Location, open_adapter, open_model
from convlib.tasks import convert
from tests.support.adapters import PREFIX, lora_pairs, save_adapter
from tests.support.folders import assert_refused, published, put
from tests.support.models import differing, llama_config, llama_shapes, load_weights, make_llama, save_checkpoint

PAIRS = lora_pairs(llama_shapes(llama_config()))
# What each trainer leaves beside an adapter, besides the tokenizer.
RUNS = {
    "Trainer": ["README.md", "training_args.bin", "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state_0.pth"],
    "DeepSpeed": ["latest", "zero_to_fp32.py", "global_step500/mp_rank_00_model_states.pt", "trainer_state.json"],
    "FSDP": ["pytorch_model_fsdp.bin", "optimizer.bin"],
    "Unsloth": ["Modelfile", "unsloth.Q8_0.gguf", "chat_template.jinja"],
    "axolotl": ["config.json", "debug.log", "checkpoint-8/adapter_model.safetensors"],
    "LLaMA-Factory": ["all_results.json", "trainer_log.jsonl", "training_loss.png", "llamaboard_config.yaml"],
    "torchtune": ["adapter_model.pt", "config.json", "original_repo_id.json", "recipe_state/recipe_state.pt"],
    "mlx-lm": ["0000100_adapters.safetensors"],
}


@pytest.fixture
def adapter(tmp_path):
    return save_adapter(tmp_path / "adapter", PAIRS)


@pytest.mark.parametrize("beside", [[], ["config.json"]])
@pytest.mark.parametrize("name", ["adapter_model", "adapters", "lora", "model"])
def test_an_adapter_is_no_source(tmp_path, adapter, name, beside):
    file = (adapter / "adapter_model.safetensors").rename(adapter / f"{name}.safetensors")
    for source in (put(adapter, beside), file):
        assert_refused(source, "is an adapter, not a model.*--adapter", tmp_path)
        assert open_adapter(Location(source)).tensors.keys() == PAIRS.keys()


def test_a_model_saved_with_its_lora_unmerged_is_refused(tmp_path):
    weights = make_llama(tmp_path / "source")
    wrapped = {PREFIX + name.replace("_proj.", "_proj.base_layer."): weight for name, weight in weights.items()}
    assert_refused(save_checkpoint(tmp_path / "source", wrapped | PAIRS), "not merged.*merge_and_unload", tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_weights_beside_an_adapter_are_refused_and_each_can_be_named(tmp_path, adapter, shards):
    base, both = tmp_path / "base", save_adapter(tmp_path / "both", PAIRS)
    for folder in (base, both):
        make_llama(folder, shards=shards)
    weights, lora = re.findall(rf"{both}/\S+", assert_refused(both, "both a model's weights and an adapter", tmp_path))

    def built(name, source, *adapters):
        (result,) = convert(source, "safetensors", adapters=adapters, dtype="float32", output=tmp_path / name)
        assert published(result.output) == {"tokenizer.json", "tokenizer_config.json"}
        return load_weights(result.output)

    assert not differing(built("a", weights), built("b", base))
    assert not differing(built("c", weights, lora), built("d", base, adapter))
    assert open_adapter(Location(both)).tensors.keys() == PAIRS.keys()


def test_an_adapter_config_that_was_left_behind_is_not_published(tmp_path):
    make_llama(put(tmp_path / "source", ["adapter_config.json"]))
    assert "adapter_config.json" not in open_model(Location(tmp_path / "source")).files


@pytest.mark.parametrize("trainer", RUNS)
def test_what_a_trainer_leaves_beside_an_adapter_is_known(adapter, trainer):
    opened = open_adapter(Location(put(adapter, RUNS[trainer])))
    assert (opened.tensors.keys(), opened.notes) == (PAIRS.keys(), ())
    assert opened.files.keys() <= {"adapter_config.json", "README.md", "chat_template.jinja"}


def test_a_config_beside_an_adapter_is_passed_on(adapter):
    assert open_adapter(Location(put(adapter, {"config.json": {"rope_theta": 5}}))).config == {"rope_theta": 5}


@pytest.mark.parametrize("name", ["non_lora_state_dict.bin", "non_lora_trainables.bin", "trainable_params.bin"])
def test_a_trained_part_of_the_model_beside_an_adapter_is_refused(adapter, name):
    for path in (put(adapter, [name]), adapter / "adapter_model.safetensors"):
        with pytest.raises(ConvlibError, match=f"more trained weights in {name}"):
            open_adapter(Location(path))


@pytest.mark.parametrize("name", ["value_head.safetensors", "pytorch_model.bin", "model.safetensors", "embeddings.pt"])
def test_other_weights_beside_an_adapter_are_refused_until_its_file_is_named(adapter, name):
    with pytest.raises(ConvlibError, match=f"more trained weights in {name}") as caught:
        open_adapter(Location(put(adapter, [name])))
    (named,) = re.findall(rf"{adapter}/\S+", str(caught.value))
    assert open_adapter(Location.parse(named, adapter)).tensors.keys() == PAIRS.keys()


def test_a_pickled_adapter_is_not_replaced_by_a_stray(tmp_path):
    folder = put(tmp_path, ["adapter_config.json", "adapter_model.bin"])
    save_file(PAIRS, folder / "value_head.safetensors")
    with pytest.raises(ConvlibError, match="only pickled weights"):
        open_adapter(Location(folder))


def test_the_card_of_the_base_does_not_go_with_a_merged_model(tmp_path, adapter):
    make_llama(put(tmp_path / "base", {"README.md": "# Base", "LICENSE": "MIT"}))
    (result,) = convert(tmp_path / "base", "safetensors", adapters=[adapter], dtype="float32", output=tmp_path / "out")
    assert published(result.output) == {"LICENSE", "tokenizer.json", "tokenizer_config.json"}


def test_a_folder_with_one_gguf_model_is_that_model(tmp_path):
    make_llama(tmp_path / "llama")
    (result,) = convert(tmp_path / "llama", "gguf", shard_size="400K", output=tmp_path / "gguf")
    splits = sorted(put(result.output, ["mmproj-F16.gguf"]).glob("llama*.gguf"))
    blob = tmp_path / "sha256-0123"
    blob.write_bytes(
        next(convert(tmp_path / "llama", "gguf", output=tmp_path / "one")[0].output.glob("*.gguf")).read_bytes()
    )
    assert len(splits) > 1
    assert [len(open_model(Location(path)).tensors) for path in (result.output, splits[-1], blob)] == [21] * 3
    assert "mmproj-F16.gguf" in open_model(Location(result.output)).notes[0]
    assert_refused(put(result.output, [f"{splits[1].name}.aria2"]), "still being downloaded", tmp_path)
    assert_refused(put(result.output, ["b.gguf"]), "several GGUF models: b.gguf, llama.*Name one file", tmp_path)
