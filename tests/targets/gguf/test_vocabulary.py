"""Vocabularies, judged by llama-tokenize against Hugging Face's tokenizers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from convlib.errors import ConvlibError
from convlib.files import LocalFile
from convlib.formats.gguf import read_header
from convlib.sources.folder import read_local
from convlib.tasks import convert
from convlib.tasks.targets.gguf import vocabulary
from tests.support.llama_cpp import last_logits, only_file, stop_tokens, tokenize, values
from tests.support.models import llama_config, llama_shapes, random_weights, save_checkpoint
from tests.support.oracles import need_llama_source, need_transformers
from tests.support.vocabularies import (
    AWKWARD,
    SPLITTINGS,
    TEMPLATE,
    edit_json,
    pre_tokenizer,
    save_byte_level,
    save_sentencepiece,
    sentencepiece_json,
)

CHAT = f"<|im_start|>user\n{AWKWARD}<|im_end|>\n<think> so<|endoftext|>"
TURNS = f"{AWKWARD}<end_of_turn>\n the end</s>"
CONTROL, USER_DEFINED, UNUSED = 3, 4, 5


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "source"


def add_weights(folder, rows=500, **changes):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2, "vocab_size": rows}
    config = llama_config(**sizes, **changes)
    return save_checkpoint(folder, random_weights(llama_shapes(config)), config)


def converted(folder, rows=500, **changes):
    (result,) = convert(add_weights(folder, rows, **changes), "gguf", output=folder.parent / "out")
    return only_file(result.output)


def tokenizer_keys(folder, rows=500, **changes):
    return {key.removeprefix("tokenizer.ggml."): it for key, it in values(converted(folder, rows, **changes)).items()}


@pytest.mark.parametrize("name", SPLITTINGS)
def test_each_way_of_splitting_gives_hugging_faces_ids(folder, name):
    tokenizer = save_byte_level(folder, name)
    path = converted(folder)
    assert values(path)["tokenizer.ggml.pre"] == name
    # llama.cpp's own rules for these two know the case of ASCII letters alone, and no combining marks.
    text = CHAT.replace("\u0301", "") if name in ("tekken", "gpt-4o") else CHAT
    assert tokenize(path, text) == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    "template", ["<|im_start|> $A", "<|im_start|> $A <|endoftext|>", "<|endoftext|> $A <|im_end|>"]
)
def test_adds_the_tokens_that_the_post_processor_adds(folder, template):
    tokenizer = save_byte_level(folder, "llama-bpe", template)
    assert tokenize(converted(folder), "the dogs") == tokenizer.encode("the dogs").ids


def test_merges_as_lines_or_pairs_and_files_as_windows_saves_them(folder):
    save_byte_level(folder)
    clean = converted(folder).read_bytes()
    document = json.loads((folder / "tokenizer.json").read_text())
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
    (folder / "tokenizer.json").write_text(json.dumps(document))
    for path in folder.glob("tokenizer*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert converted(folder).read_bytes() == clean


def test_vocab_and_merges_without_tokenizer_json(folder):
    tokenizer = save_byte_level(folder)
    tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    added = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
    edit_json(folder / "added_tokens.json", **added)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert tokenize(converted(folder), CHAT) == tokenizer.encode(CHAT).ids


@pytest.mark.parametrize("adds_space", [True, False])
@pytest.mark.parametrize("with_model", [True, False])
def test_a_marker_that_only_tokenizer_json_makes_special(folder, adds_space, with_model):
    tokenizer = save_sentencepiece(folder, adds_space)
    if not with_model:
        (folder / "tokenizer.model").unlink()
    path = converted(folder)
    assert values(path)["tokenizer.ggml.token_type"][tokenizer.token_to_id("<end_of_turn>")] == CONTROL
    assert tokenize(path, TURNS) == tokenizer.encode(TURNS).ids


def test_a_space_before_the_first_word_alone_needs_llama_cpps_override_for_chat(folder, tmp_path):
    tokenizer = save_sentencepiece(folder)
    tokenizer.normalizer, tokenizer.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_tokens([AddedToken("[INST]", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    path, chat = converted(folder), "[INST] the dogs[INST]the end"
    assert tokenize(path, "the dogs") == tokenizer.encode("the dogs").ids
    ids, _ = last_logits(path, chat, tmp_path, "--override-kv", "tokenizer.ggml.add_space_prefix=bool:false")
    assert ids == tokenizer.encode(chat).ids != tokenize(path, chat)


def test_tokenizer_model_alone(folder):
    save_sentencepiece(folder, adds_space=False, markers=("<b>",))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    processor, text = SentencePieceProcessor(str(folder / "tokenizer.model")), f"{AWKWARD}the<b>dogs"
    assert tokenize(converted(folder), text) == processor.encode(text, add_bos=True)


def test_a_stale_tokenizer_model_gives_way_to_tokenizer_json(folder):
    tokenizer = save_sentencepiece(folder)
    stale = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    del stale.pieces[300:]
    (folder / "tokenizer.model").write_bytes(stale.SerializeToString())
    assert tokenize(converted(folder), AWKWARD) == tokenizer.encode(AWKWARD).ids


@pytest.mark.parametrize(("name", "rstrip"), [("merged", True), ("Phi-3-mini", True), ("my-phi3", False)])
def test_the_tokenizer_decides_on_stripping_not_the_folders_name(tmp_path, name, rstrip):
    tokenizer = save_sentencepiece(tmp_path / name, markers=("<|end|>", "<|endoftext|>"), rstrip=rstrip)
    text = "the dogs<|end|>\n the café"
    assert tokenize(converted(tmp_path / name), text) == tokenizer.encode(text).ids


def published(name):
    """A real vocabulary from llama.cpp's tests, with their texts and the ids that Hugging Face gave for them."""
    path = need_llama_source() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    ids = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    return read_header(LocalFile.open(path)), texts, ids


def test_llama_2s_vocabulary_from_merges_alone(folder):
    header, texts, ids = published("llama-spm")
    tokenizer = sentencepiece_json(header.get("tokenizer.ggml.tokens"), header.get("tokenizer.ggml.scores"))
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    path = converted(folder, 32000, eos_token_id=2)
    assert tokenize(path, texts[-2]) == [1, *ids[-1]]
    assert tokenize(path, "".join(texts)) == tokenizer.encode("".join(texts)).ids


def test_qwen_2s_vocabulary(folder):
    header, texts, ids = published("qwen2")
    vocab = {text: id for id, text in enumerate(header.get("tokenizer.ggml.tokens")[:151643])}
    tokenizer = Tokenizer(models.BPE(vocab, [tuple(line.split(" ")) for line in header.get("tokenizer.ggml.merges")]))
    tokenizer.pre_tokenizer = pre_tokenizer("qwen2")
    tokenizer.add_special_tokens(["<|endoftext|>"])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    expected = [id for case in ids for id in (*case, 151643)]
    assert tokenize(converted(folder, 151936, eos_token_id=151643), "<|endoftext|>".join(texts)) == expected


def test_fewer_tokens_than_rows_are_padded(folder):
    count = save_byte_level(folder).get_vocab_size()
    keys = tokenizer_keys(folder, count + 2)
    assert keys["tokens"][-4:] == ["<|im_end|>", "<think>", f"[PAD{count}]", f"[PAD{count + 1}]"]
    assert keys["token_type"][-4:] == [CONTROL, USER_DEFINED, UNUSED, UNUSED]


@pytest.mark.parametrize("save", [save_byte_level, save_sentencepiece])
def test_more_tokens_than_rows_are_named(folder, save):
    tokenizer = save(folder)
    rows = tokenizer.get_vocab_size()
    tokenizer.add_tokens(["[PAD]", "<tool>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(ConvlibError, match=rf"{rows} rows, and none for the tokens '\[PAD\]' \({rows}\), '<tool>'"):
        converted(folder, rows)


def test_gemmas_image_token_needs_no_row_and_its_runs_of_spaces_are_matched(folder):
    tokenizer = save_sentencepiece(folder, adds_space=False)
    tokenizer.add_tokens([AddedToken("▁▁▁", normalized=False)])
    rows = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<image_soft_token>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert tokenize(converted(folder, rows), "   ") == [1, rows - 1]


def test_stop_tokens_that_llama_cpp_would_not_know(folder):
    tokenizer = save_byte_level(folder)
    known, end, think = map(tokenizer.token_to_id, ("<|endoftext|>", "<|im_end|>", "<think>"))
    edit_json(folder / "generation_config.json", eos_token_id=[known, think, end], temperature=1, top_k=20)
    edit_json(folder / "generation_config.json", repetition_penalty=1.25)
    keys = tokenizer_keys(folder)
    assert (keys["eos_token_id"], keys["eom_token_id"], keys.get("eot_token_id")) == (end, think, None)
    assert (keys["general.sampling.temp"], keys["general.sampling.top_k"]) == (1.0, 20)
    assert keys["general.sampling.penalty_repeat"] == 1.25


def test_llama_cpp_stops_at_every_stop_token_or_the_model_is_refused(folder):
    save_byte_level(folder)
    edit_json(folder / "generation_config.json", eos_token_id=[300, 301, 302])
    assert stop_tokens(converted(folder)) & {300, 301, 302, 303} == {300, 301, 302}
    edit_json(folder / "generation_config.json", eos_token_id=[300, 301, 302, 303])
    with pytest.raises(ConvlibError, match="room for 3 more stop tokens"):
        converted(folder)


IMAGE = {"__type": "AddedToken", "content": "<img>", "special": True}


@pytest.mark.parametrize(
    ("settings", "token_map"),
    [
        ({"additional_special_tokens": ["<tool>", "dog", "<img>"]}, {}),
        ({"extra_special_tokens": ["<img>", "<think>", "<tool>"], "additional_special_tokens": ["<cls>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<img>"}, "additional_special_tokens": ["<tool>"]}, {}),
        ({"extra_special_tokens": {}, "additional_special_tokens": [IMAGE], "tool_token": "<tool>"}, {}),
        ({"image_token": "<img>", "cls_token": "<cls>", "eos_token": "<tool>", "add_bos_token": False}, {}),
        ({}, {"additional_special_tokens": ["<tool>"], "mask_token": {"content": "<img>"}}),
        ({"added_tokens_decoder": {}, "sep_token": "<cls>"}, {"additional_special_tokens": ["<tool>"]}),
    ],
)
@pytest.mark.parametrize("save", [save_byte_level, save_sentencepiece])
def test_special_tokens_that_only_the_settings_name_get_transformers_ids(folder, save, settings, token_map):
    plain = save(folder)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", **settings)
    edit_json(folder / "special_tokens_map.json", **token_map)
    if save is save_sentencepiece and not settings:
        del (config := json.loads((folder / "tokenizer_config.json").read_text()))["added_tokens_decoder"]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    text = "the<tool>dogs<img>a<cls>it<think>so"
    expected = need_transformers().AutoTokenizer.from_pretrained(folder).encode(text)
    assert tokenize(converted(folder), text) == expected != plain.encode(text).ids


def test_a_named_token_that_has_no_row_is_left_out(folder):
    rows = save_byte_level(folder).get_vocab_size()
    clean = tokenizer_keys(folder, rows)["tokens"]
    edit_json(folder / "tokenizer_config.json", pad_token="[PAD]")
    assert tokenizer_keys(folder, rows)["tokens"] == clean


def test_special_tokens_from_the_map_or_a_list_in_the_config(folder):
    tokenizer = save_byte_level(folder)
    (folder / "tokenizer_config.json").unlink()
    edit_json(folder / "special_tokens_map.json", pad_token={"content": "<think>"})
    with pytest.raises(ConvlibError, match="Set eos_token"):
        converted(folder)
    keys = tokenizer_keys(folder, eos_token_id=[7, 9])
    assert (keys["padding_token_id"], keys["eos_token_id"], keys["eom_token_id"]) == (
        tokenizer.token_to_id("<think>"),
        7,
        9,
    )


def test_chat_templates_follow_transformers(folder):
    save_byte_level(folder)
    assert tokenizer_keys(folder)["tokenizer.chat_template"] == TEMPLATE
    listed = [{"name": "default", "template": "plain"}, {"name": "tool use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    assert {key: value for key, value in tokenizer_keys(folder).items() if "template" in key} == {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    (folder / "chat_template.jinja").write_text("newer")
    assert tokenizer_keys(folder)["tokenizer.chat_template"] == "newer"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "splits text by rules"),
        ({"normalizer": {"type": "Lowercase"}}, "'Lowercase' normalizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "'Whitespace' step"),
        ({"pre_tokenizer": None}, "no tokens for single bytes"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        ({"model": {"vocab": {"a": 0, "b": 0}}}, "'a' and 'b' one id"),
        ({"model": {"vocab": {"a": -1}}}, "tokenizer.json is malformed"),
        ({"added_tokens": [{"id": 499, "content": "a"}]}, "'a' two ids"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "post_processor"),
    ],
)
def test_refuses_a_tokenizer_that_llama_cpp_would_get_wrong(folder, changes, message):
    save_byte_level(folder)
    edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(ConvlibError, match=message):
        converted(folder)


def test_refuses_missing_damaged_and_unigram_files(folder):
    with pytest.raises(ConvlibError, match=r"no tokenizer\.json or tokenizer\.model"):
        converted(folder)
    (folder / "tokenizer.model").write_text("<html>Not found</html>\n")
    with pytest.raises(ConvlibError, match="not a SentencePiece model"):
        converted(folder)
    save_sentencepiece(folder, model_type="unigram")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ConvlibError, match="unigram"):
        converted(folder)


def test_a_second_plan_does_not_parse_again(folder, monkeypatch):
    save_byte_level(folder)
    first = converted(folder).read_bytes()
    monkeypatch.delattr(vocabulary, "_parse")
    assert converted(folder).read_bytes() == first


def places(value):
    """Each container and key in a JSON value, but for the bulk of the vocabulary."""
    keys = list(value)[:12] if isinstance(value, dict) else range(min(len(value), 3)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("save", [save_byte_level, save_sentencepiece])
def test_a_wrong_value_anywhere_gives_one_line_or_a_vocabulary(folder, save):
    save(add_weights(folder))
    clean = {path: path.read_text() for path in sorted(folder.glob("tokenizer*.json"))}

    @given(st.data(), st.sampled_from([None, -1, 1 << 70, 0.5, "x\n", "\ud800", [], [[]], {}, {"type": []}, True]))
    def check(data, wrong):
        documents = {path: json.loads(text) for path, text in clean.items()}
        spots = [place for document in documents.values() for place in places(document)]
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = wrong
        for path, document in documents.items():
            path.write_text(json.dumps(document))
        try:
            read = vocabulary.read_vocabulary(read_local(folder), 500)
        except ConvlibError as error:
            assert len(str(error).splitlines()) == 1
        else:
            assert read.metadata["tokenizer.ggml.tokens"].items == ("string", 500)

    check()
