"""The `tokenizer.` keys: one token for each row of the embedding, the special tokens, and the chat templates."""

import re
from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from convlib.cache import remembered
from convlib.errors import ConvlibError, some
from convlib.formats.gguf import Value, array, boolean, string, strings
from convlib.formats.gguf.names import PHI3_NAME
from convlib.model import Model
from convlib.model.config import Config, chat_templates, setting, text_config
from convlib.model.llama_cpp import PHI3_UNSTRIPPED, TOKEN_ROLES
from convlib.model.tokenizer_json import SPACE_MARK, AddedToken, read_tokenizer
from convlib.tasks.targets.gguf.added_tokens import SETTINGS, listed_tokens, named_tokens
from convlib.tasks.targets.gguf.special_tokens import special_keys
from convlib.tasks.targets.gguf.tokens import Files, Tokens, read_tokens

VERSION = 3
"""Raise it when the same files give other keys, so that cached vocabularies are not used."""
FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *(SETTINGS, "special_tokens_map.json", "generation_config.json"),
)
# Publishers forget to flag these, and llama.cpp would then print them and match them in untrusted text.
LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# The text-only Gemma 3 models share their tokenizer with the ones that see, and have no row for this token.
NEEDS_NO_ROW = "<image_soft_token>"
ADDED_SCORE, PADDING_SCORE = -1000.0, -10000.0


class Vocabulary(Struct, frozen=True):
    metadata: dict[str, Value]
    strips_like_phi3: bool
    """Special tokens swallow the white space after them."""


def read_vocabulary(model: Model, size: int) -> Vocabulary:
    files = {name: model.files[name] for name in FILES if name in model.files}
    config = text_config(model.config) | {key: value for key, value in model.config.items() if value is not None}
    ids = {key: config.get(key) for key in (f"{role}_token_id" for role in TOKEN_ROLES)}
    key = (VERSION, size, ids, {name: file.content_key() for name, file in files.items()})
    cached = remembered("gguf-vocabulary", key, lambda: msgspec.msgpack.encode(_parse(files, ids, size)))
    return msgspec.msgpack.decode(cached, type=Vocabulary)


def template_keys(files: Files) -> dict[str, Value]:
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in chat_templates(files).items()}
    keys = {"tokenizer.chat_template": string(templates.pop("default"))} if "default" in templates else {}
    keys |= {f"tokenizer.chat_template.{name}": string(templates[name]) for name in sorted(templates)}
    return keys | ({"tokenizer.chat_templates": strings(sorted(templates))} if templates else {})


def loader_name(name: str, strips_like_phi3: bool) -> str:
    """llama.cpp strips white space after special tokens if the name holds `phi3`, so the tokenizer decides that."""
    if strips_like_phi3:
        return name if PHI3_NAME.search(name) else f"{name} (phi3)"
    return PHI3_NAME.sub(r"\1 \2", name)


def _parse(files: Files, config_ids: Config, size: int) -> Vocabulary:
    settings, fallback, generation = (files[name].read_json() if name in files else {} for name in FILES[-3:])
    tokenizer = read_tokenizer(files["tokenizer.json"]) if "tokenizer.json" in files else None
    base = read_tokens(files, tokenizer, setting(settings, "tokenizer_class", str, "", SETTINGS))
    # transformers reads special_tokens_map.json only in the folders of its older versions.
    is_old = "added_tokens_decoder" not in settings
    named = settings | fallback if is_old else fallback | settings
    added = listed_tokens(files, settings, tokenizer)
    added |= named_tokens(named if is_old else settings, base, added, size)
    keys, ids = _token_arrays(base, added, size)
    is_sentencepiece = base.scores is not None
    if is_sentencepiece and isinstance(settings.get("add_prefix_space"), bool):
        keys["add_space_prefix"] = boolean(settings["add_prefix_space"])

    numbered = [config_ids, generation, {f"{role}_token_id": id for role, id in base.special.items()}]
    special = special_keys(ids, named, numbered, tokenizer, adds_bos=is_sentencepiece)
    stripping = [token.rstrip for token in added.values() if token.content not in PHI3_UNSTRIPPED]
    return Vocabulary(
        {f"tokenizer.ggml.{key}": value for key, value in (keys | special).items()},
        strips_like_phi3=any(stripping) and all(stripping) and {"</s>", *PHI3_UNSTRIPPED} <= ids.keys(),
    )


def _token_arrays(base: Tokens, added: Mapping[int, AddedToken], size: int) -> tuple[dict[str, Value], dict[str, int]]:
    """The base's keys with the arrays, and each token's id."""
    from gguf import TokenType

    by_id = base.texts | {id: token.content for id, token in added.items()}
    if beyond := [f"{text!r:.40} ({id})" for id, text in by_id.items() if id >= size and text != NEEDS_NO_ROW]:
        raise ConvlibError(
            f"The embedding has {size:,} rows, and none for the tokens {some(beyond)}. "
            "Use the tokenizer that came with the weights, or resize the embedding."
        )
    texts = [by_id.get(id) or f"[PAD{id}]" for id in range(size)]
    normal = int(TokenType.NORMAL)
    kinds = [base.kinds.get(id, normal) if by_id.get(id) else TokenType.UNUSED for id in range(size)]
    for id, token in added.items():
        if id < size:
            is_control = token.special or LOOKS_SPECIAL.fullmatch(token.content)
            kinds[id] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    keys = dict(base.keys)
    if base.scores is not None:
        if kinds.count(TokenType.BYTE) < 256:
            raise ConvlibError(
                "The tokenizer has no tokens for single bytes, which llama.cpp needs. Choose another target."
            )
        scores = [ADDED_SCORE if id in added else base.scores.get(id, PADDING_SCORE) for id in range(size)]
        keys["scores"] = array("f32", scores)
        # llama.cpp looks for these in the text before it marks spaces.
        for id, kind in enumerate(kinds):
            if kind == TokenType.USER_DEFINED:
                texts[id] = texts[id].replace(SPACE_MARK, " ")
    ids = {text: id for id, text in enumerate(texts)}
    if len(ids) < size:
        ((repeated, _),) = Counter(texts).most_common(1)
        raise ConvlibError(f"The tokenizer's files give {repeated!r:.40} two ids. Use files that were saved together.")
    return keys | {"tokens": strings(texts), "token_type": array("i32", kinds)}, ids
