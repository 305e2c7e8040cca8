import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.model.config import with_classic_rope
from convlib.sources.layouts import SAME_IN_BOTH, STACKED_BY_MLX, hugging_face_layout, interleaved_experts, mlx_layout
from convlib.sources.location import Location, open_model
from convlib.tasks import convert
from tests.support.gpt_oss import make_gpt_oss
from tests.support.models import save_checkpoint
from tests.support.oracles import need_module, need_transformers
from tests.support.quantized import edit_config, mlx_module, same_bits, unpacked

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 50,
    "num_experts": 3,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
# mlx-lm takes these for granted, as the published models have them.
AS_PUBLISHED = {
    "exaone4": {"sliding_window_pattern": "LG", "layer_types": ["sliding_attention", "full_attention"]},
    "olmo3": {"layer_types": ["sliding_attention", "full_attention"]},
    "phimoe": {"attention_bias": True, "lm_head_bias": True},
}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_original(folder, model):
    """No two weights are alike, and no norm is all ones, so any shift or mix-up shows."""
    need_module("torch").manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    edit_config(
        folder, lambda config: config.update({"num_experts": 3, "rope_scaling": None, **with_classic_rope(config)})
    )
    return open_model(Location(folder))


def resaved_by_mlx(source, output, load):
    output.mkdir()
    need_module("mlx_lm.utils").save_model(output, load(source))
    (output / "config.json").write_bytes((source / "config.json").read_bytes())
    return open_model(Location(output))


def load_in_mlx_lm(folder):
    return need_module("mlx_lm.utils").load_model(folder)[0]


def differing(ours, theirs):
    unequal = {name for name in ours.keys() & theirs.keys() if not same_bits(ours[name].numpy(), theirs[name].numpy())}
    return sorted(unequal | (ours.keys() ^ theirs.keys()))


@pytest.mark.parametrize("kind", [*SAME_IN_BOTH, *STACKED_BY_MLX])
def test_what_mlx_lm_saves_is_restored_to_what_transformers_saved(tmp_path, kind):
    transformers = need_transformers()
    config = transformers.AutoConfig.for_model(kind, **SIZES, **AS_PUBLISHED.get(kind, {}))
    original = save_original(tmp_path / "original", transformers.AutoModelForCausalLM.from_config(config))
    restored = hugging_face_layout(resaved_by_mlx(tmp_path / "original", tmp_path / "mlx", load_in_mlx_lm))
    assert differing(restored.tensors, original.tensors) == []
    assert restored.metadata["format"] == "pt"


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    transformers, folder = need_transformers(), tmp_path_factory.mktemp("gemma3")
    vision = {**VISION, "image_size": 64, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(text_config=SIZES, vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config)
    saved = save_original(folder, model)
    # The published names and config, which MLX's loaders expect.
    weights = {name.replace("tower.", "tower.vision_model."): tensor.numpy() for name, tensor in saved.tensors.items()}
    save_checkpoint(folder, weights, {**saved.config, "vocab_size": SIZES["vocab_size"]})
    return folder, model, open_model(Location(folder))


def test_gemma3_from_mlx_vlm_gets_its_convolution_back(tmp_path, gemma3):
    folder, _, original = gemma3
    saved = resaved_by_mlx(folder, tmp_path / "mlx", need_module("mlx_vlm.utils").load_model)
    assert differing(saved.tensors, original.tensors)
    # mlx-vlm saves the tied head as a copy.
    head = {"language_model.lm_head.weight": original.tensors["language_model.model.embed_tokens.weight"]}
    assert differing(hugging_face_layout(saved).tensors, {**original.tensors, **head}) == []


def test_gemma3_from_mlx_lm_becomes_its_text_model(tmp_path, gemma3):
    (folder, model, _), torch = gemma3, need_module("torch")
    resaved_by_mlx(folder, tmp_path / "mlx", load_in_mlx_lm)
    (result,) = convert(tmp_path / "mlx", target="safetensors", output=tmp_path / "out")
    text = need_transformers().AutoModelForCausalLM.from_pretrained(result.output)
    tokens = torch.arange(3, 20)[None]
    assert torch.allclose(text(tokens).logits, model.eval()(tokens).logits, atol=1e-6)
    assert any("without its vision tower" in note for note in result.notes)


def test_gpt_oss_goes_to_mlxs_names_and_back(tmp_path):
    make_gpt_oss(tmp_path)
    model = unpacked(tmp_path)
    renamed = mlx_layout(model)
    assert renamed.tensors["model.layers.0.mlp.experts.up_proj.weight"].shape == (4, 192, 128)
    assert differing(interleaved_experts(renamed.tensors), model.tensors) == []


@pytest.mark.parametrize("target", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("config", "words"),
    [({"model_type": "qwen3_5"}, "'qwen3_5'"), ({"model_type": "llama", "rope_traditional": True}, "rope_traditional")],
)
def test_an_unlisted_layout_is_refused_by_name(tmp_path, target, config, words):
    tensors = mlx_module("model.embed_tokens", (6, 64))[0] | {"model.norm.weight": np.ones(64, "f4")}
    save_checkpoint(tmp_path / "mlx", tensors, {**config, "quantization": {"bits": 4, "group_size": 64}})
    with pytest.raises(ConvlibError, match=f"MLX's layout.*{words}"):
        convert(tmp_path / "mlx", target=target, output=tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.*f*"))


def test_a_model_that_mlx_did_not_save_is_left_alone(tmp_path):
    model = open_model(Location(save_checkpoint(tmp_path, {"a": np.ones(2, "f4")}, {"model_type": "x"})))
    assert hugging_face_layout(model) is model
