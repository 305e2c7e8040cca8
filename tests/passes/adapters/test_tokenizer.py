"""The adapter's tokenizer files win, as transformers sees the output."""

import json

import pytest
from tokenizers import Tokenizer

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.models import llama_config, llama_shapes, make_llama
from tests.support.oracles import need_transformers


def tokenizer(folder):
    return need_transformers().AutoTokenizer.from_pretrained(folder)


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


@pytest.fixture
def base(tmp_path):
    make_llama(tmp_path / "base", eos_token_id=1)
    update(tmp_path / "base/generation_config.json", eos_token_id=1)
    update(tmp_path / "base/special_tokens_map.json", eos_token="</s>")
    return tmp_path / "base"


@pytest.fixture
def adapter(tmp_path):
    return save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(llama_config())))


def build(base, adapter):
    return convert(base, "safetensors", adapters=adapter, output=base.parent / "out")[0].output


def test_new_end_token(base, adapter):
    tuned = tokenizer(base)
    tuned.add_special_tokens({"eos_token": "<|end|>"})
    tuned.save_pretrained(adapter)
    (adapter / "trainer_state.json").write_text("{}")
    output = build(base, adapter)
    assert tokenizer(output).eos_token_id == tuned.eos_token_id > 256
    assert json.loads((output / "config.json").read_text())["eos_token_id"] == tuned.eos_token_id
    assert json.loads((output / "generation_config.json").read_text())["eos_token_id"] == [tuned.eos_token_id, 1]
    assert not (output / "trainer_state.json").exists() and not (output / "adapter_config.json").exists()


def test_template_in_the_adapters_settings_beats_the_models_file(base, adapter):
    (base / "chat_template.jinja").write_text("old")
    update(adapter / "tokenizer_config.json", **json.loads((base / "tokenizer_config.json").read_text()))
    update(adapter / "tokenizer_config.json", chat_template="new")
    assert tokenizer(build(base, adapter)).chat_template == "new"


def test_the_models_template_stays_if_the_adapter_has_none(base, adapter):
    tokenizer(base).save_pretrained(adapter)
    update(base / "tokenizer_config.json", chat_template="old")
    assert tokenizer(build(base, adapter)).chat_template == "old"


METASPACE = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": False}
UNMARK = {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "}]}


@pytest.mark.parametrize("target", ["mlx", "gguf", "safetensors"])
@pytest.mark.parametrize("fault", ["pre_tokenizer", "decoder", "vocabulary"])
def test_rules_that_do_not_fit_the_vocabulary(base, adapter, fault, target):
    saved = json.loads((base / "tokenizer.json").read_text())
    if fault == "vocabulary":
        saved["model"] = json.loads(json.dumps(saved["model"]).replace(r"\u0120", r"\u2581"))
    else:
        saved[fault] = METASPACE if fault == "pre_tokenizer" else UNMARK
    (adapter / "tokenizer.json").write_text(text := json.dumps(saved))
    broken = Tokenizer.from_str(text)
    assert " " not in broken.decode(broken.encode("the lazy dog").ids)
    with pytest.raises(ConvlibError, match=r"Adapter adapter: tokenizer\.json .* would lose its spaces"):
        convert(base, target, adapters=adapter, output=base.parent / "out")


def test_the_tokenizer_of_another_model(base, adapter):
    saved = json.loads((base / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    saved["model"]["vocab"] = dict(zip(vocab, reversed(vocab.values()), strict=True))
    (adapter / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(ConvlibError, match="gives them other ids"):
        build(base, adapter)


def test_the_adapters_modules_replace_the_models_and_its_licence_does_not(base, adapter):
    for folder, pooling in ((base, "2_Pooling"), (adapter, "1_Pooling")):
        modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
        modules.append({"path": pooling, "type": "sentence_transformers.models.Pooling"})
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / pooling).mkdir()
        update(folder / pooling / "config.json", pooling_mode_mean_tokens=True)
        (folder / "LICENSE").write_text(folder.name)
    output = build(base, adapter)
    assert [path.name for path in output.glob("*_Pooling")] == ["1_Pooling"]
    assert "1_Pooling" in (output / "modules.json").read_text() and (output / "LICENSE").read_text() == "base"
