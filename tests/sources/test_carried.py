"""What goes with a model, what stays behind, and what is refused."""

import json
import os
import re
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest

from convlib.errors import ConvlibError
from convlib.sources.location import Location, open_model
from convlib.tasks import convert
from convlib.tasks.cli import run
from tests.support.folders import INDEX, POINTER, assert_converts_like, assert_refused, make, published, put
from tests.support.hub import StandInHub
from tests.support.models import make_llama, save_tokenizer
from tests.support.oracles import need_transformers

NEEDED = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "tokenizer.model.v3", "tekken.json", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "qwen.tiktoken", "source.spm", "merges.txt", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/tool_use.jinja", "generation_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "qformer_tokenizer/tokenizer.json"),
    *("README.md", "LICENSE", "LICENSE-MODEL", "Notice.txt", "USE_POLICY.md", "LICENSE_APACHE-2.0.txt"),
]
STRAYS = [
    *("hf_token.txt", "prod.env", "train.jsonl", "notes.md", "train.py", "secrets.json", "wandb_config.json"),
    *("config.json.bak", "tokenizer.json.orig", "tokenizer_config_old.json", "LICENSE.bak", "LICENSE_KEY.txt"),
    *("drivers-license.pdf", "LICENSE~", "vocab copy.txt", "tokenizer.2.json"),
    *("old_tokenizer/tokenizer.json", "additional_chat_templates/key.txt", "1_Pooling/prod.env", "data/train.json"),
]
IRRELEVANT = [".env", ".git/config", "trainer_state.json", "optimizer.pt", "pytorch_model.bin", "onnx/model.onnx"]


def modules(*entries):
    kinds = (path.rpartition("_")[2] or "Transformer" for path in entries)
    return [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (path, kind) in enumerate(zip(entries, kinds, strict=True))
    ]


def test_only_listed_kinds_are_published_and_the_rest_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("convlib.sources.checkpoint.NAMES_IN_A_NOTE", 99)
    source = put(make(tmp_path / "source"), [*NEEDED, *STRAYS, *IRRELEVANT, "1_Pooling/config.json"])
    save_tokenizer(source)
    result = assert_converts_like(source, source, tmp_path)
    assert published(result.output) == {*NEEDED, "1_Pooling/config.json"}
    (note,) = result.notes
    folders = {"old_tokenizer/tokenizer.json": "old_tokenizer/", "data/train.json": "data/"}
    assert set(note.rpartition(": ")[2][:-1].split(", ")) == {folders.get(path, path) for path in STRAYS}


def test_every_vocabulary_file_that_transformers_knows_is_carried(tmp_path):
    root = need_transformers().__path__[0]
    texts = (path.read_text() for path in Path(root).glob("models/*/tokenization_*.py"))
    tables = [table for text in texts for table in re.findall(r"^VOCAB_FILES_NAMES = (\{[^}]*\})", text, re.MULTILINE)]
    names = {name for table in tables for name in re.findall(r': "([^"]+)"', table)}
    assert len(names) > 20
    assert open_model(Location(put(make(tmp_path), names))).files.keys() == names


@pytest.mark.parametrize("target", ["safetensors", "mlx"])
@pytest.mark.parametrize("names", [["readme.md"], ["Readme.md", "README.md", "LICENSE", "license"]], ids=str)
def test_no_two_files_of_an_output_differ_only_in_case(tmp_path, target, names):
    make_llama(put(tmp_path / "source", dict.fromkeys(names, "---\nlicense: mit\n---\n")))
    output = convert(tmp_path / "source", target, output=tmp_path / "out")[0].output
    assert len({path.lower() for path in published(output)}) == len(published(output))
    assert "license: mit" in (output / "README.md").read_text()


CODE = {
    "configuration_toy.py": """
from transformers import LlamaConfig
class ToyConfig(LlamaConfig):
    model_type = "toy_with_code"
""",
    "modeling_toy.py": """
from transformers import LlamaForCausalLM
from .configuration_toy import ToyConfig
from .layers import (
    DEPTH,
)
class Toy(LlamaForCausalLM):
    config_class, depth = ToyConfig, DEPTH
if __name__ == "__main__":
    print(open("hf_token.txt"), open("train.json"))
""",
    "layers.py": "from .constants import DEPTH\n",
    "constants.py": "DEPTH = 7\n",
    "tokenization_toy.py": 'VOCAB_FILES_NAMES = {"vocab_file": "rwkv_vocab_v1.txt"}\n',
    "rwkv_vocab_v1.txt": "a",
}


def test_code_that_auto_map_names_goes_along_with_its_imports(tmp_path, monkeypatch):
    source = put(tmp_path / "source", {**CODE, "train.py": "", "hf_token.txt": "hf_x", "train.json": "{}"})
    classes = {"AutoConfig": "configuration_toy.ToyConfig", "AutoModelForCausalLM": "modeling_toy.Toy"}
    make_llama(source, model_type="toy_with_code", auto_map=classes)
    put(source, {"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_toy.Slow", None]}}})
    output = convert(source, "safetensors", output=tmp_path / "out")[0].output
    assert published(output) == {*CODE, "tokenizer.json", "tokenizer_config.json"}
    transformers = need_transformers()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    assert transformers.AutoModelForCausalLM.from_pretrained(output, trust_remote_code=True).depth == 7


def test_code_cannot_lead_out_of_the_folder(tmp_path):
    put(tmp_path, {"outside.py": "", "source/a.py": "from ..outside import x\nfrom .a import y"})
    source = make(tmp_path / "source", config={"auto_map": {"AutoModel": "a.A"}, "model_file": "../outside.py"})
    assert list(open_model(Location(source)).files) == ["a.py"]


def test_the_modules_of_sentence_transformers_go_along_with_their_weights(tmp_path):
    source = make(tmp_path / "source")
    dense = (make(tmp_path / "dense", seed=1) / "model.safetensors").read_bytes()
    needed = {
        "modules.json": modules("", "1_Pooling", "2_Dense", "3_Router", "4_Normalize"),
        **dict.fromkeys(["sentence_bert_config.json", "config_sentence_transformers.json"], "{}"),
        **dict.fromkeys(["1_Pooling/config.json", "2_Dense/config.json", "3_Router/query_0_Dense/config.json"], "{}"),
        "2_Dense/model.safetensors": dense,
        "3_Router/router_config.json": {"types": {"query_0_Dense": "sentence_transformers.models.Dense"}},
        "3_Router/query_0_Dense/pytorch_model.bin": "PK",
    }
    put(put(source, needed), ["2_Dense/pytorch_model.bin", "2_Dense/hf_token.txt", "5_Dense/config.json"])
    output = assert_converts_like(source, source, tmp_path).output
    assert published(output) == needed.keys()
    assert (output / "2_Dense/model.safetensors").read_bytes() == dense
    assert run(["verify", str(output)]) == 0
    assert_refused(
        put(source, {"2_Dense/model.safetensors": dense[:-1]}), "2_Dense/model.safetensors is 1 byte", tmp_path
    )


def test_a_transformer_in_a_subfolder_moves_to_the_top(tmp_path):
    source = tmp_path / "source"
    inner = put(make(source / "0_Transformer"), ["vocab.txt", "sentence_bert_config.json"])
    put(source, ["config.json", "1_Pooling/config.json"])
    put(source, {"modules.json": modules("0_Transformer", "1_Pooling")})
    result = assert_converts_like(source, inner, tmp_path)
    assert not result.notes
    assert published(result.output) == {
        "vocab.txt",
        "sentence_bert_config.json",
        "modules.json",
        "1_Pooling/config.json",
    }
    assert json.loads((result.output / "modules.json").read_text()) == modules("", "1_Pooling")
    assert json.loads((result.output / "config.json").read_text())["model_type"] == "toy"
    assert_refused(make(source, seed=1), "one model for transformers, and another in 0_Transformer", tmp_path)


@pytest.mark.parametrize("path", ["../other", "/etc", ".git"])
def test_a_module_cannot_lead_out_of_the_folder(tmp_path, path):
    assert_refused(put(make(tmp_path / "source"), {"modules.json": modules("", path)}), "outside", tmp_path)


DAMAGES = {
    "is a Git LFS pointer": lambda path: path.write_text(POINTER),
    "is a link to a file that is gone": lambda path: path.symlink_to("gone"),
    "is still being downloaded, as .*aria2": lambda path: put(path.parent, [path.name, f"{path.name}.aria2"]),
    "is still being downloaded, as .*part": lambda path: put(path.parent, [f"{path.name}.part"]),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "tokenizer.model", "chat_template.jinja", "a.py", "2_Dense/model.safetensors"],
)
def test_a_needed_file_that_has_not_arrived_is_refused_by_name(tmp_path, name, damage):
    source = make(tmp_path / "source", config={"auto_map": {"AutoModel": "a.A"}})
    put(source, {"modules.json": modules("", "2_Dense"), "2_Dense/config.json": {}})
    (source / name).unlink(missing_ok=True)
    DAMAGES[damage](source / name)
    assert_refused(source, f"^{name} {damage}", tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", '{"model": {"vocab', "not valid JSON"),
        ("tokenizer_config.json", '{"a": 1,}', "not valid JSON"),
        ("tokenizer.model", "", "empty"),
        ("chat_template.jinja", "é".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_side_file_that_no_loader_reads_is_not_copied(tmp_path, name, content, message):
    assert_refused(put(make(tmp_path / "source"), {name: content}), f"{name} is {message}", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_what_windows_saves_becomes_plain_utf8(tmp_path, encoding):
    texts = {"tokenizer_config.json": '{"eos_token": "é"}', "chat_template.jinja": "é"}
    source = make(tmp_path / "source", shards=3)
    for name, text in {**texts, INDEX: (source / INDEX).read_text()}.items():
        (source / name).write_text(text, encoding)
    output = assert_converts_like(source, source, tmp_path).output
    assert {name: (output / name).read_bytes().decode() for name in texts} == texts


def test_a_stray_may_be_broken(tmp_path):
    source = put(make(tmp_path / "source"), {"pytorch_model.bin": POINTER, "x.json": "{", "x.json.aria2": ""})
    (source / "latest").symlink_to("gone")
    (source / "loop").symlink_to("loop")
    os.mkfifo(source / "pipe")
    assert_converts_like(source, source, tmp_path)


def peak_of_refusing(source, message):
    tracemalloc.start()
    try:
        with pytest.raises(ConvlibError, match=message):
            open_model(Location(source))
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["config.json", "README.md", "tokenizer.json", "tokenizer_config.json", INDEX])
def test_a_file_past_its_limit_is_refused_unread(tmp_path, name):
    os.truncate(put(make(tmp_path), [name]) / name, 2 << 30)
    assert peak_of_refusing(tmp_path, f"{name} has 2,147,483,648 bytes, over the limit") < 1 << 20


def test_a_config_of_empty_lists_is_refused_unparsed(tmp_path):
    put(make(tmp_path), {"config.json": b'{"a":[' + b"[]," * 2_000_000 + b"[]]}"})
    assert peak_of_refusing(tmp_path, "more than 300,000 lists") < 20_000_000


def test_a_header_of_empty_lists_is_refused_unparsed(tmp_path):
    header = b'{"a":[' + b"[]," * 33_000_000 + b"[]]}"
    put(tmp_path, {"model.safetensors": len(header).to_bytes(8, "little") + header})
    assert peak_of_refusing(tmp_path, "limit of 500,000 tensors") < 210_000_000
    (tmp_path / "model.safetensors").unlink()


def test_a_folder_on_the_hub_is_read_as_a_local_one(tmp_path, monkeypatch):
    source = put(make(tmp_path / "source"), [*STRAYS, "1_Pooling/config.json"])
    put(source, {"chat_template.jinja": "\ufeffHello", "large/README.md": bytes(9 << 20), "bad/vocab.txt": POINTER})
    make(source / "large"), make(source / "bad")
    with closing(StandInHub()) as hub:
        hub.publish(source)
        for variable, value in hub.environment(tmp_path / "home").items():
            monkeypatch.setenv(variable, value)
        output = assert_converts_like(hub.name, source, tmp_path).output
        assert_refused(f"{hub.name}:large", "README.md has .* over the limit", tmp_path)
        assert_refused(f"{hub.name}:bad", "vocab.txt is a Git LFS pointer", tmp_path)
    assert published(output) == {"chat_template.jinja", "1_Pooling/config.json"}
    assert (output / "chat_template.jinja").read_bytes() == b"Hello"
