"""Repaired configs and chat templates, against transformers' own reading."""

import copy
import json

import pytest

from convlib.errors import ConvlibError
from convlib.files import LocalFile
from convlib.model.config import chat_templates, setting, with_classic_rope
from tests.support.models import save_tokenizer
from tests.support.oracles import need_transformers

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 3e5}
BY_LAYER = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 777.0}}


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("llama", {"rope_type": "default", "rope_theta": 5e5}),
        ("qwen2", YARN),
        ("phi", {"rope_type": "linear", "factor": 2.0, "rope_theta": 2e4, "partial_rotary_factor": 0.25}),
        ("gemma3_text", BY_LAYER),
    ],
)
def test_the_classic_rope_keys_alone_say_the_same(kind, parameters):
    def reading(config):
        found = need_transformers().AutoConfig.for_model(**copy.deepcopy(config)).rope_parameters
        for level in (found, found.get("full_attention", {})):
            level.pop("type", None)
        return found

    modern = {"model_type": kind, "max_position_embeddings": 2048, "rope_parameters": parameters}
    both = with_classic_rope({"text_config": modern})["text_config"]
    classic = {key: value for key, value in both.items() if key != "rope_parameters"}
    assert reading(classic) == reading(both) == reading(modern)
    assert with_classic_rope(classic) == classic


@pytest.mark.parametrize("in_settings", [None, "plain", [{"name": n, "template": n * 2} for n in ("default", "rag")]])
@pytest.mark.parametrize("files", [[], ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]])
def test_chat_templates(tmp_path, in_settings, files):
    save_tokenizer(tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": in_settings}))
    for path in (tmp_path / name for name in files):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(f"{path.name}\r\nsecond line".encode())
    theirs = need_transformers().AutoTokenizer.from_pretrained(tmp_path).chat_template or {}
    paths = {path.relative_to(tmp_path).as_posix(): path for path in tmp_path.rglob("*.*")}
    ours = chat_templates({name: LocalFile.open(path) for name, path in paths.items()})
    assert ours == ({"default": theirs} if isinstance(theirs, str) else theirs)


@pytest.mark.parametrize(("value", "message"), [(None, "has no n"), (True, "a whole number"), ("8", "a whole number")])
def test_a_setting_of_the_wrong_type(value, message):
    with pytest.raises(ConvlibError, match=message):
        setting({"n": value}, "n", int)
