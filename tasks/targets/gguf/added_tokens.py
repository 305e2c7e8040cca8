"""The tokens that transformers matches whole before it splits a text, from each file that can list or name one."""

from collections.abc import Iterator
from typing import Any

import msgspec

from convlib.model.config import Config
from convlib.model.tokenizer_json import AddedToken, TokenId, TokenizerJson, decoded, read_typed
from convlib.tasks.targets.gguf.tokens import Files, Tokens

SETTINGS = "tokenizer_config.json"
# In the order in which transformers gives ids to those that are new.
ROLE_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def listed_tokens(files: Files, settings: Config, tokenizer: TokenizerJson | None) -> dict[int, AddedToken]:
    """By id. Where files disagree on a token's text, the later one here wins; any of them can make it special."""
    listed = read_typed(files["added_tokens.json"], dict[str, TokenId]) if "added_tokens.json" in files else {}
    described = msgspec.json.encode(settings.get("added_tokens_decoder") or {})
    tokens: dict[int, AddedToken] = {}
    for id, token in (
        *((id, AddedToken(text)) for text, id in listed.items()),
        *decoded(SETTINGS, described, dict[TokenId, AddedToken]).items(),
        *((token.id, token) for token in (tokenizer.added_tokens if tokenizer else ())),
    ):
        was_special = id in tokens and tokens[id].special and tokens[id].content == token.content
        tokens[id] = AddedToken(token.content, id, token.special or was_special, token.rstrip)
    return tokens


def named_tokens(settings: Config, base: Tokens, listed: dict[int, AddedToken], rows: int) -> dict[int, AddedToken]:
    """The special tokens that the settings give by their text alone. One that is new takes the next id.

    If that id has no row, transformers cannot run the token either, so it is left out.
    """
    texts = base.texts | {id: token.content for id, token in listed.items()}
    ids = {text: id for id, text in texts.items()}
    following = max(texts, default=-1) + 1
    named = {}
    for text in _special_texts(settings):
        if text not in ids:
            ids[text] = following
            following += 1
        id = ids[text]
        if id < rows and id not in listed and id not in base.kinds:
            named[id] = AddedToken(text, id, special=True)
    return named


def token_text(entry: Any) -> str | None:
    """Settings give a token as its text, or as an object that holds it."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _special_texts(settings: Config) -> Iterator[str]:
    entries = [settings.get(key) for key in ROLE_KEYS]
    entries += [entry for key, entry in settings.items() if key.endswith("_token")]
    extra = settings.get("extra_special_tokens")
    if isinstance(extra, dict):
        entries += extra.values()
    # Version 4's name for the list counts unless the new name holds one.
    unnamed = extra if extra and isinstance(extra, list) else settings.get("additional_special_tokens")
    if isinstance(unnamed, list):
        entries += unnamed
    return filter(None, map(token_text, entries))
