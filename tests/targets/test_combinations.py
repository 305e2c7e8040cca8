"""Sources, adapters and targets together. Each output's own consumer must give the logits of transformers or PEFT."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.sweep.compare import convert_upstream
from convlib import ConvlibError
from convlib.tasks import convert
from tests.support import llama_cpp
from tests.support.adapters import load_pretrained, logits, pretend_to_train
from tests.support.builds import contents
from tests.support.imatrices import random_sums, save_imatrix
from tests.support.models import make_llama, save_checkpoint
from tests.support.oracles import need_module, need_transformers

TARGETS = ("safetensors", "mlx", "gguf")
TEXT = "the quick brown fox jumps"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def tokenizer(folder):
    return need_transformers().AutoTokenizer.from_pretrained(folder)


def run(target, folder, text):
    """The text's ids and the logits after it, from the program that the target is for."""
    if target == "gguf":
        return llama_cpp.last_logits(llama_cpp.only_file(folder), text, folder.parent)
    if target == "mlx":
        with mx.stream(mx.cpu):
            model, own = need_module("mlx_lm").load(str(folder))
            return own.encode(text), np.array(model(mx.array([own.encode(text)]))[0, -1])
    ids = tokenizer(folder).encode(text)
    return ids, logits(load_pretrained(folder), ids)[0, -1]


def check(source, oracle, ids, text=TEXT, **keys):
    expected = logits(oracle, ids)[0, -1]
    for target in TARGETS:
        (result,) = convert(source, target, output=source.parent / f"to-{target}", **keys)
        found_ids, found = run(target, result.output, text)
        assert found_ids == ids, target
        np.testing.assert_allclose(found, expected, atol=2e-3 * expected.std(), err_msg=target)


@pytest.fixture
def base(tmp_path):
    make_llama(tmp_path / "base", np.float32, tie_word_embeddings=True, eos_token_id=1)
    return tmp_path / "base"


@pytest.mark.parametrize("adapted", [False, True])
def test_a_head_that_differs_is_kept_though_the_config_says_tied(tmp_path, adapted):
    source = tmp_path / "source"
    make_llama(source, np.float32)
    update(source / "config.json", tie_word_embeddings=True)
    oracle, keys = load_pretrained(source), {}
    if adapted:
        keys = {"adapters": tmp_path / "adapter"}
        oracle = pretend_to_train(oracle, keys["adapters"], target_modules=["q_proj"], trainable_token_indices=[5, 9])
    check(source, oracle, tokenizer(source).encode(TEXT), **keys)


def test_one_changed_row_unties_a_stored_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("convlib.files.SETTLE_NS", 0)
    monkeypatch.setattr("convlib.passes.tying.TILE_ELEMENTS", 1000)
    source, output = tmp_path / "source", tmp_path / "out"
    weights = make_llama(source, np.float32, tie_word_embeddings=True, vocab_size=1000)
    weights[HEAD] = weights[EMBEDDING].copy()
    for tied in (True, False):
        save_checkpoint(source, weights)
        convert(source, output=output)
        assert (HEAD not in mx.load(str(output / "model.safetensors"))) is tied
        weights[HEAD][200] += 1


def test_a_head_that_mlx_lm_cannot_hold_is_refused(tmp_path, monkeypatch):
    source = tmp_path / "source"
    make_llama(source, tie_word_embeddings=False)
    update(source / "config.json", tie_word_embeddings=True)
    # With this config, Llama's loader stands in for those that drop a head whatever they are told.
    monkeypatch.setattr(
        "convlib.tasks.targets.mlx.respelling.with_classic_rope", lambda config: config | {"tie_word_embeddings": True}
    )
    with pytest.raises(ConvlibError, match=r"in place of lm_head\.weight, and the two differ"):
        convert(source, output=tmp_path / "out")


def test_an_adapter_that_grows_the_vocabulary_unties_and_brings_its_tokenizer(base, tmp_path):
    adapter, tuned = tmp_path / "adapter", tokenizer(base)
    tuned.add_tokens([f"<x{number}>" for number in range(322 - len(tuned))])
    tuned.add_special_tokens({"eos_token": "<|done|>"})
    tuned.chat_template = "tuned"
    (base / "chat_template.jinja").write_text("old")
    update(base / "generation_config.json", eos_token_id=1)
    model = load_pretrained(base)
    model.resize_token_embeddings(323, mean_resizing=False)
    oracle = pretend_to_train(model, adapter, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    tuned.save_pretrained(adapter)
    text = f"{TEXT}{tuned.decode([321])}the"
    assert 321 in tuned.encode(text)
    check(base, oracle, tuned.encode(text), text, adapters=adapter)
    file = llama_cpp.only_file(tmp_path / "to-gguf")
    assert llama_cpp.tokenize(file, "<|done|>") == [322]
    keys = llama_cpp.values(file)
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.chat_template"]) == (322, "tuned")
    _, own = need_module("mlx_lm").load(str(tmp_path / "to-mlx"))
    assert (own.eos_token_ids, own.chat_template) == ({1, 322}, "tuned")


@pytest.mark.parametrize("target", TARGETS)
def test_an_adapters_tokens_without_rows_are_refused(base, tmp_path, target):
    pretend_to_train(load_pretrained(base), tmp_path / "adapter", target_modules=["q_proj"])
    tuned = tokenizer(base)
    tuned.add_tokens([*(f"<x{number}>" for number in range(320 - len(tuned))), "<rowless>"])
    tuned.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ConvlibError, match=r"320 rows, and none for the adapter's tokens '<rowless>'\."):
        convert(base, target, output=tmp_path / "out", adapters=tmp_path / "adapter")


def test_an_adapter_on_a_quantized_source(base, tmp_path):
    convert(base, output=tmp_path / "packed", bits=4)
    stored = mx.load(str(tmp_path / "packed/model.safetensors"))
    weights = {name: stored[name] for name in stored if name.endswith(".weight")}
    for module in (name.removesuffix(".scales") for name in stored if name.endswith(".scales")):
        weights[f"{module}.weight"] = mx.dequantize(*(stored[f"{module}.{p}"] for p in ("weight", "scales", "biases")))
    save_checkpoint(base, {name: np.array(weight) for name, weight in weights.items()})
    oracle = pretend_to_train(load_pretrained(base), tmp_path / "adapter", target_modules=["k_proj", "embed_tokens"])
    check(tmp_path / "packed", oracle, tokenizer(base).encode(TEXT), adapters=tmp_path / "adapter")


def test_our_outputs_convert_again_to_every_target(base, tmp_path):
    oracle = pretend_to_train(load_pretrained(base), tmp_path / "adapter", target_modules=["k_proj", "lm_head"])
    convert(base, "safetensors", output=tmp_path / "first", adapters=tmp_path / "adapter")
    convert(tmp_path / "first", "mlx", output=tmp_path / "second")
    check(tmp_path / "second", oracle, tokenizer(base).encode(TEXT))


def test_files_saved_on_windows(base):
    oracle, ids = load_pretrained(base), tokenizer(base).encode(TEXT)
    for file in base.glob("*.json"):
        file.write_bytes(json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    (base / "chat_template.jinja").write_bytes("one\r\ntwo".encode("utf-8-sig"))
    check(base, oracle, ids)
    assert tokenizer(base.parent / "to-mlx").chat_template == "one\ntwo"


def test_a_folder_that_is_reused_equals_a_fresh_one(base, tmp_path):
    steps = [("mlx", {"bits": 4, "shard_size": "100K"}), ("gguf", {"quant": "Q8_0"}), ("safetensors", {}), ("gguf", {})]
    for number, (target, keys) in enumerate([*steps, ("mlx", {})]):
        for folder in ("reused", f"fresh-{number}"):
            convert(base, target, output=tmp_path / folder, force=True, **keys)
        assert contents(tmp_path / "reused") == contents(tmp_path / f"fresh-{number}")


@pytest.mark.parametrize("keys", [{"target": "mlx", "bits": 4}, {"target": "gguf", "quant": "Q4_0"}], ids=str)
def test_each_edited_input_reaches_the_output(base, tmp_path, monkeypatch, keys):
    # Files count as settled at once, so that everything is remembered.
    monkeypatch.setattr("convlib.files.SETTLE_NS", 0)
    shapes = {f"blk.{layer}.ffn_up.weight": (192, 128) for layer in range(2)}
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", random_sums(shapes))
    extended = tokenizer(base)
    extended.add_tokens(["<new>"])
    edits = [
        lambda: None,
        lambda: save_imatrix(imatrix, random_sums(shapes, seed=1)),
        lambda: (base / "chat_template.jinja").write_text("one"),
        lambda: (base / "chat_template.jinja").write_text("two"),
        lambda: extended.backend_tokenizer.save(str(base / "tokenizer.json")),
        lambda: update(base / "generation_config.json", eos_token_id=[1, 7]),
        lambda: update(base / "config.json", rope_theta=500.0),
        lambda: (base / "chat_template.jinja").unlink(),
    ]
    before = None
    for number, edit in enumerate(edits):
        edit()
        convert(base, output=tmp_path / "out", imatrix=imatrix, **keys)
        copy = shutil.copytree(base, tmp_path / str(number) / base.name)
        convert(copy, output=copy.parent / "out", imatrix=shutil.copy(imatrix, copy.parent), **keys)
        assert before != contents(tmp_path / "out") == contents(copy.parent / "out"), number
        before = contents(tmp_path / "out")


def test_stop_ids_reach_the_config_as_upstream_writes_them(base, tmp_path):
    update(base / "generation_config.json", eos_token_id=[1, 7])
    convert(base, output=tmp_path / "ours")
    convert_upstream("mlx-lm", base, tmp_path / "theirs")
    ours, theirs = (json.loads((tmp_path / each / "config.json").read_text()) for each in ("ours", "theirs"))
    assert ours == theirs and ours["eos_token_id"] == [1, 7]


@pytest.mark.parametrize("target", ["safetensors", "mlx"])
def test_side_files_are_copied_byte_for_byte_and_the_index_is_not(tmp_path, target):
    source, output = tmp_path / "source", tmp_path / "out"
    make_llama(source, shards=3)
    for name in ("LICENSE", "chat_template.jinja", "preprocessor_config.json"):
        (source / name).write_bytes(b"{ }\r\n")
    convert(source, target, output=output)
    for name in ("LICENSE", "chat_template.jinja", "preprocessor_config.json", "tokenizer.json"):
        assert (output / name).read_bytes() == (source / name).read_bytes()
    assert not any(b"-of-00003" in file.read_bytes() for file in output.glob("*.index.json"))


@pytest.mark.parametrize(
    ("value", "keys"),
    [
        *((value, {"bits": 4}) for value in (np.nan, np.inf)),
        (np.nan, {"mode": "mxfp4"}),
        *((value, {"target": "gguf", "quant": "Q8_0"}) for value in (np.nan, -np.inf, 1e9)),
        *((1e6, {"target": target, "dtype": "float16"}) for target in TARGETS),
    ],
    ids=str,
)
def test_a_value_that_cannot_be_stored_names_its_tensor(tmp_path, value, keys):
    weights = make_llama(tmp_path / "source", np.float32)
    weights["model.layers.1.mlp.up_proj.weight"][100, 70] = value
    save_file(weights, tmp_path / "source/model.safetensors")
    with pytest.raises(ConvlibError, match=r"layers\.1\.mlp\.up_proj|blk\.1\.ffn_up"):
        convert(tmp_path / "source", output=tmp_path / "out", **keys)


def test_a_float_preset_and_another_dtype_are_refused(base, tmp_path):
    with pytest.raises(ConvlibError, match="quant = F16 and dtype = bfloat16 disagree"):
        convert(base, "gguf", output=tmp_path / "out", quant="F16", dtype="bfloat16")


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, lambda states: states.mean(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
    ids=["mean", "last"],
)
def test_llama_cpp_pools_an_embedding_model_as_its_folder_says(base, tmp_path, settings, pool):
    (base / "modules.json").write_text('[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]')
    (base / "1_Pooling").mkdir()
    update(base / "1_Pooling/config.json", **settings)
    (result,) = convert(base, "gguf", output=tmp_path / "out")
    flags = ("--embd-output-format", "raw", "--embd-normalize", -1, *llama_cpp.EXACT)
    printed = llama_cpp.run("llama-embedding", "-m", llama_cpp.only_file(result.output), "-p", TEXT, *flags)
    states = logits(load_pretrained(base).model, tokenizer(base).encode(TEXT))[0]
    np.testing.assert_allclose(np.array(printed.split(), float), pool(states), atol=2e-3)
    assert not result.notes
