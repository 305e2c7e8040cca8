"""llama.cpp with --lora gives the logits of PEFT and mlx-lm with the adapter, or the adapter is refused."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.adapters import load_pretrained, logits, lora_pairs, pretend_to_train, save_adapter
from tests.support.builds import run
from tests.support.hub import StandInHub
from tests.support.llama_cpp import all_logits, only_file, read_gguf
from tests.support.models import llama_config, llama_shapes, random_weights, save_checkpoint
from tests.support.oracles import need_module, need_transformers
from tests.support.vocabularies import edit_json, pre_tokenizer, save_byte_level, save_numbered_tokens

TOKENS = (9, 17, 250, 5, 99, 6, 7, 299, 42, 17)
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
VOCABULARY = {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}
UNEVEN = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 40}}
LINEAR = {"target_modules": "all-linear"}
TEXT_ONLY = {"target_modules": r".*language_model.*_proj"}


def save_base(folder, model_type, fused=False, **changes):
    """Returns the model in transformers."""
    need_transformers()
    from benchmarks.gguf_sweep import STARTS
    from benchmarks.sweep.reference import Reference, tiny_config

    reference = Reference(tiny_config(model_type, STARTS.get(model_type, {}) | changes))
    reference.model.save_pretrained(folder, save_original_format=not fused)
    save_numbered_tokens(folder, 320)
    return reference.model


def write(source, adapters, output, **keys):
    (result,) = convert(source, "gguf-lora", adapters=adapters, output=output, **keys)
    return result


def check(tmp_path, expected, unadapted, source="base", adapters=("adapter",), tolerance=1e-4, **keys):
    (base,) = convert(tmp_path / "base", "gguf", quant="F32", output=tmp_path / "gguf", file_name="base.gguf")
    lora = write(tmp_path / source, [tmp_path / name for name in adapters], tmp_path / "out", **keys)
    prompt = "".join(f"<{id}>" for id in TOKENS)
    found = all_logits(only_file(base.output), prompt, tmp_path, "--lora", only_file(lora.output))
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected - unadapted)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [
        ("llama", {"head_dim": 16}, LINEAR | UNEVEN),
        ("llama", {}, VOCABULARY),
        ("qwen2", {"tie_word_embeddings": True}, LINEAR),
        ("qwen3", {}, LINEAR),
        ("phi3", {}, LINEAR),
        ("gemma3", {}, TEXT_ONLY),
        ("mixtral", {}, EXPERTS | {"target_parameters": [*EXPERTS["target_parameters"], "gate.weight"]}),
        ("qwen3_moe", {"moe_intermediate_size": 96}, EXPERTS),
        ("qwen3_moe", {"moe_intermediate_size": 96, "fused": True}, EXPERTS),
        ("gpt_oss", {}, EXPERTS),
        ("gpt_oss", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_logits_equal_pefts(tmp_path, model_type, changes, options):
    model = save_base(tmp_path / "base", model_type, **changes)
    unadapted = logits(model, TOKENS)[0]
    expected = logits(pretend_to_train(model, tmp_path / "adapter", **options), TOKENS)[0]
    check(tmp_path, expected, unadapted, tolerance=3e-3 if model_type == "gemma3" else 1e-4)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_logits_equal_mlx_lms(tmp_path, model_type):
    mx = need_module("mlx.core")
    from tests.passes.adapters import test_mlx_lm as mlx_lm

    save_base(tmp_path / "base", model_type)
    (converted,) = convert(tmp_path / "base", "mlx", output=tmp_path / "mlx")
    models = mlx_lm.pretend_to_train(converted.output, tmp_path / "adapter"), mlx_lm.load(converted.output)
    expected, unadapted = (np.array(model(mx.array([TOKENS])))[0] for model in models)
    for source in ("base", "mlx"):
        check(tmp_path, expected, unadapted, source, force=True)


def test_two_adapters_add_up_on_a_gguf_base_in_half_precision(tmp_path):
    unadapted = logits(save_base(tmp_path / "base", "llama"), TOKENS)[0]
    first = pretend_to_train(load_pretrained(tmp_path / "base"), tmp_path / "first", **LINEAR)
    second = pretend_to_train(first.merge_and_unload(), tmp_path / "second", r=2, target_modules=["q_proj"])
    expected = logits(second, TOKENS)[0]
    check(tmp_path, expected, unadapted, "gguf/base.gguf", ("first", "second"), tolerance=5e-3, dtype="float16")
    tensors = read_gguf(tmp_path / "out/first-second-LoRA-F16.gguf")[1]
    assert tensors["blk.0.attn_q.weight.lora_a"][:2] == ("F16", (6, 128))


def test_a_tied_base_that_stores_only_its_head(tmp_path):
    model = save_base(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    weights = load_file(tmp_path / "base/model.safetensors")
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, tmp_path / "base/model.safetensors")
    unadapted = logits(model, TOKENS)[0]
    check(tmp_path, logits(pretend_to_train(model, tmp_path / "adapter"), TOKENS)[0], unadapted)


def test_single_experts_of_different_ranks(tmp_path):
    """transformers 4 had a module for each expert, so only some may be adapted. The merged model is the reference."""
    unadapted = logits(save_base(tmp_path / "base", "qwen3_moe"), TOKENS)[0]
    weights = load_file(tmp_path / "base/model.safetensors")
    pairs = {}
    for expert, rank in ((1, 4), (3, 2)):
        name = f"model.layers.0.mlp.experts.{expert}.up_proj.weight"
        pairs |= (pair := lora_pairs({name: weights[name].shape}, rank, size=0.2))
        a, b = pair.values()
        weights[name] = weights[name] + 12 / rank * b @ a
    save_adapter(tmp_path / "adapter", pairs, rank_pattern={"3.up_proj": 2})
    save_file(weights, shutil.copytree(tmp_path / "base", tmp_path / "merged") / "model.safetensors")
    check(tmp_path, logits(load_pretrained(tmp_path / "merged"), TOKENS)[0], unadapted)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", {"use_dora": True}, "DoRA's magnitudes"),
        ("llama", {"modules_to_save": ["lm_head"]}, r"modules_to_save \(lm_head"),
        ("llama", {"trainable_token_indices": [3]}, "trainable tokens"),
        ("qwen2", {"bias": "lora_only"}, "trained biases"),
        ("qwen2", {"lora_bias": True}, "trained biases"),
        ("gemma3_text", {"target_modules": ["embed_tokens"]}, "a model that ties them"),
        ("gemma3_text", {"target_modules": ["lm_head"]}, "a model that ties them"),
        ("gemma3", {"target_modules": ["q_proj"]}, "vision_tower.* only the language model's matrices"),
        ("gemma2", {}, "does not write adapters for 'gemma2' models"),
    ],
)
def test_refuses_what_llama_cpp_cannot_apply(tmp_path, model_type, options, message):
    pretend_to_train(save_base(tmp_path / "base", model_type), tmp_path / "adapter", **options)
    with pytest.raises(ConvlibError, match=message):
        write(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("rows", "message"), [(320, "embed_tokens.* not the source's"), (324, "a resized vocabulary")])
def test_refuses_a_saved_embedding_that_is_not_the_bases(tmp_path, rows, message):
    model = save_base(tmp_path / "base", "llama")
    model.resize_token_embeddings(rows, mean_resizing=False).weight.data[105] = 0
    pretend_to_train(model, tmp_path / "adapter", save={"save_embedding_layers": True})
    with pytest.raises(ConvlibError, match=message):
        write(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    assert not list(tmp_path.glob("out/*.gguf"))


@pytest.fixture
def pair(tmp_path):
    """A base, and an adapter with a copy of its tokenizer."""
    config = llama_config(vocab_size=500)
    base = save_checkpoint(tmp_path / "base", random_weights(llama_shapes(config)), config)
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(config)))
    for folder in (base, adapter):
        save_byte_level(folder)
    return base, adapter


def change_tokenizer(folder, *tokens, splitting="qwen2", **settings):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.pre_tokenizer = pre_tokenizer(splitting)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **settings)


def test_a_new_padding_token_is_harmless_and_a_new_template_goes_beside_the_file(pair, tmp_path):
    assert "template" not in write(*pair, tmp_path / "plain").usage
    change_tokenizer(pair[1], "[PAD]", pad_token="[PAD]", eos_token="<|endoftext|>", chat_template="{{ own }}")
    result = write(*pair, tmp_path / "out")
    assert result.usage.endswith(f"--chat-template-file {result.output}/adapter-LoRA-F32.jinja")
    assert (result.output / "adapter-LoRA-F32.jinja").read_text() == "{{ own }}"
    assert only_file(result.output).read_bytes() == only_file(tmp_path / "plain").read_bytes()


def test_a_tokenizer_that_transformers_saved_again_is_the_bases(pair, tmp_path):
    plain = only_file(write(*pair, tmp_path / "plain").output)
    need_transformers().AutoTokenizer.from_pretrained(pair[1]).save_pretrained(pair[1])
    assert only_file(write(*pair, tmp_path / "out").output).read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(
    ("tokens", "changes", "message"),
    [
        (["<tool>"], {}, r"other tokens than the base's \('<tool>'\)"),
        ([], {"splitting": "llama-bpe"}, "other rules than the base's"),
        ([], {"eos_token": "<think>"}, r"a new stop token \('<think>'\)"),
    ],
)
def test_refuses_another_tokenizer(pair, tmp_path, tokens, changes, message):
    change_tokenizer(pair[1], *tokens, **changes)
    with pytest.raises(ConvlibError, match=message):
        write(*pair, tmp_path / "out")


def test_refuses_other_rope_settings_and_a_missing_adapter(pair, tmp_path):
    (pair[1] / "config.json").write_text(json.dumps(llama_config(vocab_size=500, rope_theta=5e5)))
    with pytest.raises(ConvlibError, match="rope"):
        write(*pair, tmp_path / "out")
    with pytest.raises(ConvlibError, match="add --adapter"):
        write(pair[0], [], tmp_path / "out")


def test_no_weights_of_a_base_on_the_hub_are_downloaded(tmp_path):
    config = llama_config(vocab_size=16_000, tie_word_embeddings=True)
    shapes = llama_shapes(config | {"tie_word_embeddings": False})
    base = save_checkpoint(tmp_path / "base", random_weights(shapes), config)
    save_byte_level(base)
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(shapes))
    with closing(StandInHub()) as hub:
        hub.publish(base)
        flags = ("--adapter", adapter, "--to", "gguf-lora", "-o", tmp_path / "remote")
        run("convlib", "convert", hub.name, *flags, **hub.environment(tmp_path / "home"))
        assert hub.bytes_sent < (base / "model.safetensors").stat().st_size / 8
    assert (
        only_file(tmp_path / "remote").read_bytes()
        == only_file(write(base, adapter, tmp_path / "out").output).read_bytes()
    )
