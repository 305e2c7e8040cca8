"""An adapter that cannot be merged whole, or rightly, is refused in one line that names it."""

import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.adapters import PREFIX, lora_pairs, merged, save_adapter
from tests.support.models import llama_config, llama_shapes, make_llama, save_checkpoint

PAIRS = lora_pairs(llama_shapes(llama_config()))
Q = f"{PREFIX}model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    make_llama(folder := tmp_path_factory.mktemp("base"))
    return folder


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(module, rows, columns):
    return {f"{module}.lora_A.weight": ones(4, columns), f"{module}.lora_B.weight": ones(rows, 4)}


def refusal(base, adapter):
    with pytest.raises(ConvlibError, match=r"^Adapter tuned: [^\n]*\.$") as caught:
        merged(base, adapter)
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *(({"init_lora_weights": start}, start) for start in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")),
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        ({"arrow_config": {"top_k": 3}}, "arrow_config"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"rank_pattern": {"(q|k|v|o)_proj": 4, "(.*)*(.*)*X": 4}}, "'(.*)*(.*)*X' in rank_pattern"),
        ({"alpha_pattern": {"a{99999999999}": 4}}, "not a regular expression"),
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"r": 8}, "has rank 4, but adapter_config.json says 8"),
        ({"r": 0}, "says 0"),
        ({"lora_alpha": None}, "has no lora_alpha"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"rank_pattern": {"q_proj": float("nan")}}, "must be a number"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern"),
    ],
)
def test_options(base, tmp_path, config, named):
    assert named in refusal(base, save_adapter(tmp_path / "tuned", PAIRS, **config))


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (pair(f"{PREFIX}model.layers.2.self_attn.q_proj", 256, 128), "layers.2.self_attn.q_proj, which would have no"),
        ({f"{PREFIX}score.weight": ones(2, 128)}, "score.weight, which would have no effect"),
        ({f"{Q}.lora_E": ones(4, 1)}, "lora_E"),
        ({f"{PREFIX}lm_head.lora_A.weight": ones(4, 128)}, "lm_head has no lora_B"),
        ({f"{Q}.lora_magnitude_vector": ones(256)}, "does not call for"),
        ({f"{Q}.lora_B.bias": ones(256)}, "the layer has no bias"),
        ({f"{Q}.lora_A.weight": ones(0)}, "shards gathered"),
        ({f"{Q}.lora_A.weight": np.ones((4, 128), np.int8)}, "is I8"),
        (pair(Q, 128, 256), "shape [128, 256], but model.layers.0.self_attn.q_proj.weight has [256, 128]"),
        (pair(Q.replace(PREFIX, "base_model."), 256, 128), "under two names"),
        ({f"{Q}.lora_A.default.weight": ones(4, 128)}, "under two spellings"),
        ({f"{PREFIX}model.norm.weight": ones(64)}, "shape [64]"),
        ({f"{PREFIX}lm_head.weight": ones(330, 128)}, "different vocabularies"),
        ({f"{PREFIX}lm_head.token_adapter.trainable_tokens_delta": ones(2, 128)}, "trainable_token_indices"),
    ],
)
def test_tensors(base, tmp_path, tensors, named):
    assert named in refusal(base, save_adapter(tmp_path / "tuned", PAIRS | tensors))


def test_a_folder_without_its_config(base, tmp_path):
    (save_adapter(tmp_path / "tuned", PAIRS) / "adapter_config.json").unlink()
    assert "no adapter_config.json" in refusal(base, tmp_path / "tuned")


def test_a_key_that_could_mean_two_weights(tmp_path):
    base = save_checkpoint(tmp_path / "base", {f"{part}.up.weight": ones(6, 8) for part in ("model", "text_model")})
    assert "could mean" in refusal(base, save_adapter(tmp_path / "tuned", pair(f"{PREFIX}up", 6, 8)))


def test_square_experts_whose_orientation_nothing_tells(tmp_path):
    base = save_checkpoint(tmp_path / "base", {"experts.down_proj": ones(2, 8, 8)})
    adapter = save_adapter(tmp_path / "tuned", pair(f"{PREFIX}experts", 8, 8), r=2, target_parameters=["down_proj"])
    assert "fit either way" in refusal(base, adapter)


@pytest.mark.parametrize("marks", [{"lora_B_layout": "mixed"}, {"unsloth_fused_expert_lora": {"lora_A_layout": "new"}}])
def test_experts_in_an_unknown_layout(tmp_path, marks):
    base = save_checkpoint(tmp_path / "base", {"experts.down_proj": ones(2, 6, 8)})
    options = {"r": 2, "target_parameters": ["down_proj"], **marks}
    assert "_layout" in refusal(base, save_adapter(tmp_path / "tuned", pair(f"{PREFIX}experts", 6, 8), **options))


def test_a_diverged_adapter_fails_the_build_by_name(base, tmp_path):
    adapter = save_adapter(tmp_path / "tuned", PAIRS | {f"{Q}.lora_B.weight": ones(256, 4) * np.nan})
    with pytest.raises(ConvlibError, match=r"layers\.0\.self_attn\.q_proj\.weight.* holds NaN"):
        convert(base, "safetensors", adapters=adapter, output=tmp_path / "out")


def test_harmless_spellings_change_nothing(base, tmp_path):
    renamed = {
        key.replace("model.layers", "language_model.model.layers").replace(".weight", ".default.weight"): value
        for key, value in PAIRS.items()
    }
    records = {"unsloth_training_method": "qlora", "lora_B_layout": "rank_major", "remark": "the second try"}
    # What is left of these after conversion to a plain LoRA.
    records |= {"corda_config": {"corda_method": "ipm"}, "lora_ga_config": {"scale": "stable"}}
    records |= {"auto_mapping": {"unsloth_fixed": True}, "init_lora_weights": "Gaussian", "lora_dropout": 0.1}
    odd = save_adapter(tmp_path / "odd", renamed, lora_alpha=1.0, alpha_pattern={r"(\w+\.)+\w+_proj": 12.0}, **records)
    config = odd / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b", ", b",\r\n"))
    ours, clean = merged(base, odd), merged(base, save_adapter(tmp_path / "clean", PAIRS))
    assert all(ours.tensors[name].numpy().tobytes() == t.numpy().tobytes() for name, t in clean.tensors.items())


@pytest.mark.parametrize(
    ("trained_on", "noted"),
    [
        ("org/llama", True),
        ("unsloth/llama-bnb-4bit", True),
        ("org/Llama-Instruct", False),
        ("unsloth/Meta-Llama-Instruct-unsloth-bnb-4bit", False),
        ("mlx-community/llama-instruct-bf16", False),
        ("/a/b", False),
    ],
)
def test_another_base_model_is_pointed_out(tmp_path, trained_on, noted):
    make_llama(base := tmp_path / "models--org--llama-instruct/snapshots" / ("0" * 40))
    notes = merged(base, save_adapter(tmp_path / "tuned", PAIRS, base_model_name_or_path=trained_on)).notes
    assert any(f"trained on {trained_on}" in note for note in notes) == noted
