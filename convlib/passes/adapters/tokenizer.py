"""An adapter's own tokenizer, end-of-sequence token, chat template and other side files, which win over the model's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convlib.artifact import json_bytes
from convlib.errors import ConvlibError, some
from convlib.files import SourceFile
from convlib.model import Model
from convlib.model.config import chat_templates, setting, text_config, with_text_setting
from convlib.model.names import embedding_and_head
from convlib.model.tokenizer_json import TokenizerJson
from convlib.passes.tokenizer import TOKENIZER, check_tokenizer, look_up
from convlib.sources import kinds
from convlib.sources.edited import EditedFile

Files = Mapping[str, SourceFile]

SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
TEMPLATES = ("chat_template.", "additional_chat_templates/")
VOCABULARIES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "spiece.model")
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")


def with_adapters_tokenizer(model: Model, adapter: Model) -> Model:
    own = {path: file for path, file in adapter.files.items() if not _about_the_adapter(path)}
    if not own:
        return model
    check_tokenizer(
        own, "Check that the adapter was not trained on such text, and take the tokenizer out of its folder."
    )
    # A loader would prefer these files of the model to the adapter's.
    outranking: list[str] = []
    if SETTINGS in own:
        outranking += TOKEN_LISTS
    if own.keys() & VOCABULARIES:
        outranking.append(TOKENIZER)
    if chat_templates(own):
        outranking += TEMPLATES
    if kinds.MODULES in own:
        outranking += filter(_in_a_module, model.files)
    files = {path: file for path, file in model.files.items() if not path.startswith(tuple(outranking))} | own
    if not chat_templates(files):
        for name, text in chat_templates(model.files).items():
            if name.isidentifier():
                path = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
                files[path] = EditedFile(path, text.encode())
    note = f"Taken from the adapter {adapter.origin.name}: {', '.join(own)}."
    result = replace(model, files=dict(sorted(files.items())), notes=(*model.notes, note))
    token = special_token(own, "eos_token")
    return _ending_at(result, token) if token and token != special_token(model.files, "eos_token") else result


def _about_the_adapter(path: str) -> bool:
    return path == kinds.ADAPTER_CONFIG or kinds.carried_kind(path) in (kinds.MODEL_CARD, kinds.LICENCE)


def _in_a_module(path: str) -> bool:
    """Whether the file is in the folder of a sentence-transformers module."""
    folder, _, name = path.partition("/")
    return bool(name) and folder not in kinds.OTHER_FOLDERS and folder not in kinds.TOKENIZER_FOLDERS


def check_tokens_have_rows(base: Model, merged: Model) -> None:
    """That an adapter's tokenizer gives the ids which the merged embedding is for."""
    embedding, _ = embedding_and_head(merged.tensors)
    file, original = (model.files.get(TOKENIZER) for model in (merged, base))
    if not embedding or not file or not original or file is original:
        return
    # A LoRA cannot learn another vocabulary, but an embedding that is saved whole can.
    reads_the_base = any(leaf.file in base.weight_files for leaf in merged.tensors[embedding].leaves)
    if reads_the_base and look_up("mostly-moved", _mostly_moved, file, original):
        raise ConvlibError(
            f"The adapter's {TOKENIZER} lacks most of the model's tokens, or gives them other ids. "
            "Use the model that the adapter was trained on, or take the tokenizer out of its folder."
        )
    # MLX reads past the end of an embedding without a word. A padding token is never looked up.
    rows = (merged.tensors[embedding].shape or (0,))[0]
    if beyond := _tokens_from(file, rows):
        excused = {special_token(merged.files, "pad_token"), *_tokens_from(original, rows)}
        if tokens := [f"{token!r:.40}" for token in beyond if token not in excused]:
            raise ConvlibError(
                f"The embedding has {rows:,} rows, and none for the adapter's tokens {some(tokens)}. "
                "Save the adapter with save_embedding_layers=True, or take the tokenizer out of its folder."
            )


def _mostly_moved(tokenizer: TokenizerJson, original: TokenizerJson) -> bool:
    """Renaming a few spare tokens is usual."""
    moved = sum(tokenizer.ids.get(token) != number for token, number in original.vocab.items())
    return 2 * moved > len(original.vocab)


def _tokens_from(file: SourceFile, first: int) -> list[str]:
    def answer(tokenizer: TokenizerJson) -> list[str]:
        return [token for token, number in tokenizer.ids.items() if number >= first]

    return look_up(("from", first), answer, file)


def special_token(files: Files, key: str) -> str | None:
    for path in (SETTINGS, "special_tokens_map.json"):
        if path in files and (token := files[path].read_json().get(key)):
            return str(token.get("content") if isinstance(token, dict) else token)
    return None


def _ending_at(model: Model, token: str) -> Model:
    """Loaders stop at the ids in the configs, whatever the tokenizer says. The old ones still stop generation."""
    number = token_id(model.files, token)
    files = dict(model.files)
    if GENERATION in files:
        generation = files[GENERATION].read_json()
        stops = _stops(generation.get("eos_token_id"))
        if number not in stops:
            files[GENERATION] = EditedFile(GENERATION, json_bytes(generation | {"eos_token_id": [number, *stops]}))
    known = number in _stops(text_config(model.config).get("eos_token_id"))
    config = model.config if known or not model.config else with_text_setting(model.config, "eos_token_id", number)
    return replace(model, config=config, files=files)


def _stops(value: Any) -> list[int]:
    return value if isinstance(value, list) else [] if value is None else [value]


def token_id(files: Files, token: str) -> int:
    settings = files[SETTINGS].read_json() if SETTINGS in files else {}
    for number, entry in setting(settings, "added_tokens_decoder", dict, {}, SETTINGS).items():
        if isinstance(entry, dict) and entry.get("content") == token and number.isdecimal():
            return int(number)
    file = files.get(TOKENIZER)
    found = look_up(("id", token), lambda tokenizer: tokenizer.ids.get(token), file) if file else None
    if found is None:
        raise ConvlibError(f"The special token {token!r} is not in tokenizer.json. Save the whole tokenizer again.")
    return int(found)
