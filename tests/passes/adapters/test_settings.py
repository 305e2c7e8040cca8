"""A config.json beside an adapter, saved by transformers from a model's own."""

import copy
import json
from dataclasses import replace

import pytest

from convlib.errors import ConvlibError
from convlib.model import Model, Origin
from convlib.passes.adapters.settings import with_adapters_settings
from convlib.sources.location import Location, open_model
from convlib.tasks import convert
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.llama_cpp import only_file
from tests.support.models import differing, llama_config, llama_shapes, load_weights, make_llama
from tests.support.oracles import need_transformers

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
COMMON = {"max_position_embeddings": 4096, "rope_theta": 500000, "torch_dtype": "bfloat16", "num_hidden_layers": 2}
GEMMA = {"model_type": "gemma3_text", "rope_local_base_freq": 10000.0, "sliding_window": 512, **COMMON}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "num_hidden_layers": 6}
CLASSIC = {
    "llama": {**COMMON, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 1024}},
    "qwen2": {**COMMON, "rope_scaling": None, "sliding_window": 4096, "use_sliding_window": False},
    "qwen3_moe": {**COMMON, "rope_scaling": YARN, "num_experts": 4, "use_sliding_window": False},
    "phi": {**COMMON, "partial_rotary_factor": 0.5},
    "gemma3": {"text_config": GEMMA, "vision_config": {"image_size": 28, "patch_size": 14}},
}


def loaded(config):
    return need_transformers().AutoConfig.for_model(**copy.deepcopy(config))


def applied(config, beside):
    return with_adapters_settings(Model(Origin("base"), config, {}, {}), Model(Origin("tuned"), beside, {}, {}))


@pytest.mark.parametrize("kind", CLASSIC)
def test_saving_again_for_training_changes_nothing(kind):
    config = {"model_type": kind, **CLASSIC[kind]}
    training = {"use_cache": False, "pad_token_id": 7, "dtype": "float16", "quantization_config": {"bits": 4}}
    result = applied(config, loaded(config).to_dict() | training | {"unsloth_version": "2026.1"})
    assert result.config == config and not result.notes


@pytest.mark.parametrize("saved", [True, False], ids=["saved", "by hand"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma3"])
@pytest.mark.parametrize(
    "change", [{"rope_theta": 1e4}, {"rope_scaling": YARN | {"factor": 2.0}}, {"max_position_embeddings": 8192}]
)
def test_transformers_reads_the_result_as_the_trained_model(kind, change, saved):
    config = {"model_type": kind, **CLASSIC[kind]}
    trained = config | ({"text_config": GEMMA | change} if kind == "gemma3" else change)
    result = applied(config, loaded(trained).to_dict() if saved else trained)
    ours, theirs = (loaded(each).get_text_config() for each in (result.config, trained))
    assert ours.max_position_embeddings == theirs.max_position_embeddings and result.notes
    assert _without_old_key(ours.rope_parameters) == _without_old_key(theirs.rope_parameters)


def _without_old_key(rope):
    return {key: _without_old_key(rope[key]) for key in rope if key != "type"} if isinstance(rope, dict) else rope


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        ({"model_type": "qwen2"}, "model_type = 'qwen2'"),
        ({"text_config": GEMMA | {"num_hidden_layers": 12}}, "num_hidden_layers = 12"),
        ({"vision_config": {"image_size": 56}}, "vision_config.image_size = 56"),
    ],
)
def test_another_models_config_is_refused(beside, named):
    with pytest.raises(ConvlibError, match=named):
        applied({"model_type": "gemma3", **CLASSIC["gemma3"]}, beside)


def test_mistrals_config_fits_its_gguf(tmp_path):
    make_llama(tmp_path / "base")
    convert(tmp_path / "base", "gguf", output=tmp_path / "gguf")
    adapter = save_adapter(tmp_path / "tuned", lora_pairs(llama_shapes(llama_config())))
    keys = {"target": "safetensors", "dtype": "float32", "adapters": adapter}
    convert(tmp_path / "base", output=tmp_path / "direct", **keys)
    (adapter / "config.json").write_text(json.dumps(llama_config(model_type="mistral")))
    convert(only_file(tmp_path / "gguf"), output=tmp_path / "restored", **keys)
    assert not differing(load_weights(tmp_path / "restored"), load_weights(tmp_path / "direct"))


def test_a_query_scale_is_not_applied_to_a_gguf_that_may_hold_it_already(tmp_path):
    make_llama(tmp_path / "base")
    convert(tmp_path / "base", "gguf", output=tmp_path / "gguf")
    model = replace(open_model(Location(only_file(tmp_path / "gguf"))), config={"query_pre_attn_scalar": 16})
    with pytest.raises(ConvlibError, match="query_pre_attn_scalar = 24"):
        with_adapters_settings(model, replace(model, config={"query_pre_attn_scalar": 24}))
