"""The converter's keys, with the corrections that convlib makes for the architectures that it writes by itself."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
from xxhash import xxh3_128_hexdigest

from convlib.cache import remembered
from convlib.errors import ConvlibError
from convlib.formats.gguf import Metadata, Value, array, string
from convlib.formats.gguf.sampling import GENERATION, sampling_keys
from convlib.formats.gguf.values import KINDS
from convlib.model import Model
from convlib.model.config import Config, text_config
from convlib.model.tokenizer_json import TokenizerJson, read_tokenizer
from convlib.model.tokenizer_splitting import splitting_name
from convlib.model.tying import predicts_tokens
from convlib.tasks.targets.gguf.added_tokens import SETTINGS, listed_tokens
from convlib.tasks.targets.gguf.settings import Settings, within_window
from convlib.tasks.targets.gguf.special_tokens import listed_ids, stop_keys
from convlib.tasks.targets.gguf.tokens import class_splitting
from convlib.tasks.targets.gguf.traced.showing import folder_key
from convlib.tasks.targets.gguf.vocabulary import loader_name, read_vocabulary, template_keys
from convlib.tracer.llama_cpp.messages import UNKNOWN_SPLITTING, File

VERSION = 1
"""Raise it when the same keys get other corrections, so that cached ones are not used."""
TOKENIZER = "tokenizer.ggml."
# The converter guesses these from a folder's name, or from a path in the config.
GUESSED = ("general.basename", "general.finetune", "general.organization", "general.version")
NORMAL, CONTROL = 1, 3
# llama.cpp reads the pre-tokenizer's name for BPE alone. This is what the converter usually writes for WordPiece.
UNREAD_NAMES = {"bert": "bert-bge"}


def file_keys(file: File, name: str) -> dict[str, Value]:
    keys = {key: Value(KINDS[kind], data) for key, (kind, data) in file.metadata.items() if key not in GUESSED}
    return keys | {"general.name": string(name)}


def corrected(keys: Metadata, model: Model) -> dict[str, Value]:
    result = {**keys, **sampling_keys(model.files)}
    if "tokenizer.chat_template" not in keys:
        result |= template_keys(model.files)
    vocabulary = {key.removeprefix(TOKENIZER): value for key, value in keys.items() if key.startswith(TOKENIZER)}
    if "tokens" not in vocabulary:
        return result
    result["general.name"] = string(loader_name(keys["general.name"].decode(), _strips_like_phi3(keys, model)))
    # Decoding a vocabulary takes longer than the rest of a run with nothing to do.
    digests = {key: xxh3_128_hexdigest(value.data) for key, value in vocabulary.items()}
    cached = remembered(
        "gguf-corrections",
        (VERSION, digests, folder_key(model)),
        lambda: msgspec.msgpack.encode(_vocabulary_changes(vocabulary, model)),
    )
    changes = msgspec.msgpack.decode(cached, type=dict[str, Value])
    return result | {TOKENIZER + key: value for key, value in changes.items()}


def _strips_like_phi3(keys: Metadata, model: Model) -> bool:
    if keys["general.architecture"].decode().startswith("phi"):
        with suppress(ConvlibError):
            return read_vocabulary(model, keys[f"{TOKENIZER}tokens"].items[1]).strips_like_phi3
    return False


def context_within_window(keys: Metadata, config: Config) -> Settings:
    """For a window that transformers applies, and of which the converter records nothing."""
    text = text_config(config)
    context = keys.get(f"{keys['general.architecture'].decode()}.context_length")
    family = str(text.get("model_type"))
    is_applied = family != "llama" and text.get("use_sliding_window", not family.startswith(("qwen", "smollm")))
    is_recorded = any("sliding_window" in key for key in keys)
    if not context or is_recorded or not is_applied or not isinstance(text.get("sliding_window"), int):
        return Settings()
    return within_window(text, context.decode())


def _vocabulary_changes(keys: Metadata, model: Model) -> dict[str, Value]:
    files = model.files
    settings = files[SETTINGS].read_json() if SETTINGS in files else {}
    tokenizer = read_tokenizer(files["tokenizer.json"]) if "tokenizer.json" in files else None
    kind, texts = keys["model"].decode(), keys["tokens"].decode()
    generates = GENERATION in files or predicts_tokens(model)
    changes = _stops(keys, model, texts) if generates and "eos_token_id" in keys else {}
    if keys.get("pre") == string(UNKNOWN_SPLITTING):
        name = _splitting(tokenizer, settings) if kind == "gpt2" else UNREAD_NAMES.get(kind, "default")
        changes["pre"] = string(name)
    if kind != "llama" or "token_type" not in keys:
        return changes
    types = keys["token_type"].decode()
    for id, token in listed_tokens(files, settings, tokenizer).items():
        if token.special and texts[id : id + 1] == [token.content] and types[id] == NORMAL:
            types[id] = CONTROL
    changes["token_type"] = array("i32", types)
    if "scores" in keys and len(set(keys["scores"].decode())) == 1:
        with suppress(ConvlibError, KeyError):
            changes["scores"] = read_vocabulary(model, len(texts)).metadata[f"{TOKENIZER}scores"]
    return changes


def _splitting(tokenizer: TokenizerJson | None, settings: Mapping[str, object]) -> str:
    if tokenizer:
        return splitting_name(tokenizer.pre_tokenizers, bool(tokenizer.model.ignore_merges))
    if name := class_splitting(str(settings.get("tokenizer_class"))):
        return name
    raise ConvlibError(
        "llama.cpp's converter does not know how this tokenizer splits text, and there is no tokenizer.json to say. "
        "Load the tokenizer with transformers and save it again."
    )


def _stops(keys: Metadata, model: Model, texts: list[str]) -> dict[str, Value]:
    generation = model.files[GENERATION].read_json() if GENERATION in model.files else {}
    stops = listed_ids([model.config, text_config(model.config), generation], "eos", len(texts))
    return stop_keys(stops, {text: id for id, text in enumerate(texts)}, keys)
