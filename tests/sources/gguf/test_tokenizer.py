"""Restored tokenizers against the originals, and against the ids that llama.cpp's tests record for real ones."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer

from convlib.formats.gguf import Header, array, string, strings, u32
from convlib.sources.gguf.tokenizer import restored_tokenizer
from convlib.tasks import convert
from tests.support.gguf_sources import header_of, to_gguf
from tests.support.models import llama_config, llama_shapes, random_weights, save_checkpoint
from tests.support.oracles import need_llama_source, need_module
from tests.support.vocabularies import AWKWARD, SPLITTINGS, save_byte_level, save_sentencepiece

CHAT = [{"role": "user", "content": AWKWARD}, {"role": "assistant", "content": " <think> the dogs</s>"}]


def loaded(header):
    files, ids = restored_tokenizer("x.gguf", header)
    return Tokenizer.from_buffer(files["tokenizer.json"]), ids


def with_weights(folder):
    config = llama_config(vocab_size=500, num_hidden_layers=1)
    return save_checkpoint(folder, random_weights(llama_shapes(config)), config)


@pytest.mark.parametrize("name", SPLITTINGS)
def test_each_way_of_splitting_gives_the_originals_ids(tmp_path, name):
    original = save_byte_level(tmp_path / "original", name, "<|im_start|> $A <|im_end|>" if "e" in name else "$A")
    restored, _ = loaded(header_of(to_gguf(with_weights(tmp_path / "original"), tmp_path / "gguf")))
    text = f"{AWKWARD}<|im_end|> <think>a"
    assert restored.encode(text).ids == original.encode(text).ids
    assert restored.get_vocab() == original.get_vocab()


@pytest.mark.parametrize("kind", ["byte-level", "llama", "gemma"])
def test_transformers_and_mlx_lm_encode_chats_and_decode_as_with_the_original(tmp_path, kind):
    original = tmp_path / "original"
    if kind == "byte-level":
        save_byte_level(original)
    else:
        save_sentencepiece(original, adds_space=kind == "llama", markers=("<end_of_turn>", "<|im_start|>"))
    settings = json.loads((original / "tokenizer_config.json").read_text())
    settings.pop("added_tokens_decoder", None)
    if kind != "llama":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (original / "tokenizer_config.json").write_text(json.dumps(settings))
    convert(to_gguf(with_weights(original), tmp_path / "gguf"), "safetensors", output=tmp_path / "restored")

    ours, theirs = (need_module("mlx_lm.tokenizer_utils").load(tmp_path / name) for name in ("restored", "original"))
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)
    assert ours.encode(AWKWARD) == theirs.encode(AWKWARD)
    assert (ours.bos_token, ours.eos_token) == (theirs.bos_token, theirs.eos_token)
    stream = ours.detokenizer
    for id in ours.encode(AWKWARD, add_special_tokens=False):
        stream.add_token(id)
    stream.finalize()
    assert stream.text == ours.decode(ours.encode(AWKWARD), skip_special_tokens=True) == AWKWARD


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen2", "starcoder"])
def test_real_vocabularies_give_the_ids_of_their_originals(name):
    path = need_llama_source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer, _ = loaded(header_of(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    # The ids were recorded before transformers stopped adding a space to a text that starts with one.
    cases = [case for case in zip(texts, expected, strict=True) if name != "llama-spm" or not case[0].startswith(" ")]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text, _ in cases] == [ids for _, ids in cases]


def test_merges_are_found_where_the_converter_wrote_no_scores():
    header = header_of(need_llama_source() / "models/ggml-vocab-llama-spm.gguf")
    unscored = Header(3, header.metadata | {"tokenizer.ggml.scores": array("f32", [-1000.0] * 32000)}, {})
    assert loaded(unscored)[0].encode(AWKWARD).ids == loaded(header)[0].encode(AWKWARD).ids


def test_gemmas_runs_of_spaces_keep_their_spelling_and_are_matched_whole(tmp_path):
    original = save_sentencepiece(tmp_path / "original", adds_space=False, markers=())
    original.add_tokens([AddedToken("▁▁▁", normalized=True)])
    original.save(str(tmp_path / "original/tokenizer.json"))
    header = header_of(to_gguf(with_weights(tmp_path / "original"), tmp_path / "gguf"))
    restored, _ = loaded(header)
    assert "   " in header.get("tokenizer.ggml.tokens")
    assert "▁▁▁" in restored.encode(AWKWARD).tokens
    assert restored.encode(AWKWARD).ids == original.encode(AWKWARD).ids


@pytest.mark.parametrize(
    ("tokens", "stops"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|python_tag|>"], [0, 1, 2]),
        (["<|return|>", "<|end|>", "<|call|>", "<|start|>"], [0, 2]),
    ],
)
def test_generation_stops_where_llama_cpp_stops(tokens, stops):
    keys = {
        "model": string("gpt2"),
        "pre": string("gpt-2"),
        "tokens": strings([*tokens, "</s>"]),
        "token_type": array("i32", [3, 3, 3, 3, 1]),
        "merges": strings([]),
        "eos_token_id": u32(0),
    }
    _, ids = loaded(Header(3, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {}))
    assert ids["eos_token_id"] == stops
