"""Which tokens begin, end and pad a text, gathered from the five files that may say so."""

from collections.abc import Mapping, Sequence
from typing import Any

from convlib.errors import ConvlibError
from convlib.formats.gguf import Metadata, Value, boolean, u32
from convlib.model.config import Config
from convlib.model.llama_cpp import KNOWN_STOPS, SPARE_STOP_KEYS, TOKEN_ROLES
from convlib.model.tokenizer_json import TokenizerJson
from convlib.tasks.targets.gguf.added_tokens import token_text


def special_keys(
    ids: Mapping[str, int],
    named: Config,
    numbered: Sequence[Config],
    tokenizer: TokenizerJson | None,
    adds_bos: bool,
) -> dict[str, Value]:
    """The keys under `tokenizer.ggml.`.

    A token that `named` gives by its text wins over the ids in `numbered`. `adds_bos` holds where no file says.
    """
    chosen, stops = {}, listed_ids(numbered, "eos", len(ids))
    for role in TOKEN_ROLES:
        text = token_text(named.get(f"{role}_token"))
        if text is not None and text in ids:
            chosen[role] = ids[text]
        elif listed := listed_ids(numbered, role, len(ids)):
            chosen[role] = listed[0]
    if "eos" not in chosen:
        raise ConvlibError("No file names the token that ends a text. Set eos_token in tokenizer_config.json.")
    stops.insert(0, chosen["eos"])

    if tokenizer is None:
        adds = {"bos": named.get("add_bos_token", adds_bos) is True, "eos": named.get("add_eos_token") is True}
    else:
        # llama.cpp can add no tokens but these two, so they must be the ones that the tokenizer adds.
        around = added_around(tokenizer, ids)
        adds = {role: role in around for role in ("bos", "eos")}
        chosen |= around
    keys = {f"{TOKEN_ROLES[role]}_token_id": u32(id) for role, id in chosen.items()}
    keys |= {f"add_{role}_token": boolean(added and role in chosen) for role, added in adds.items()}
    return keys | stop_keys(stops, ids, keys)


def stop_keys(stops: Sequence[int], ids: Mapping[str, int], keys: Metadata) -> dict[str, Value]:
    """The keys to add, so that llama.cpp stops at each of `stops`."""
    recognised = {keys[key].decode() for key in ("eos_token_id", *SPARE_STOP_KEYS) if key in keys}
    recognised |= {ids.get(text) for text in KNOWN_STOPS}
    others = [id for id in dict.fromkeys(stops) if id not in recognised]
    spare = [key for key in SPARE_STOP_KEYS if key not in keys]
    if len(others) > len(spare):
        raise ConvlibError(
            f"A GGUF has room for {len(spare)} more stop tokens, and this model has {others!s:.80}, "
            "so llama.cpp would run past some. Shorten eos_token_id in generation_config.json and config.json."
        )
    return {key: u32(id) for key, id in zip(spare, others, strict=False)}


def listed_ids(configs: Sequence[Config], role: str, size: int) -> list[int]:
    entries = (config.get(f"{role}_token_id") for config in configs)
    ids = (id for entry in entries for id in (entry if isinstance(entry, list) else [entry]))
    return [id for id in ids if type(id) is int and 0 <= id < size]


def added_around(tokenizer: TokenizerJson, ids: Mapping[str, int]) -> dict[str, int]:
    """The tokens that the post-processor puts before and after a text, as `bos` and `eos`."""
    around: dict[str, int] = {}
    for step in tokenizer.post_processors:
        template: Any = [] if step.get("type") == "ByteLevel" else step.get("single")
        role = "bos"
        for item in template if isinstance(template, list) else [None]:
            match item:
                case {"Sequence": _}:
                    role = "eos"
                case {"SpecialToken": {"id": str(text)}} if text in ids and role not in around:
                    around[role] = ids[text]
                case _:
                    raise ConvlibError(
                        "The post_processor in tokenizer.json adds more than one known token before or after a text, "
                        "which llama.cpp cannot do. Choose another target."
                    )
    return around
