"""tokenizer.json and its settings, from a GGUF's vocabulary: byte-level BPE, or SentencePiece's BPE."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec
from gguf import TokenType

from convlib.artifact import json_bytes
from convlib.errors import ConvlibError
from convlib.formats.gguf import Header
from convlib.formats.gguf.names import PHI3_NAME
from convlib.model.llama_cpp import KNOWN_STOPS, PHI3_UNSTRIPPED, SPARE_STOP_KEYS, TOKEN_ROLES
from convlib.model.tokenizer_json import SPACE_MARK, Rule
from convlib.model.tokenizer_splitting import PATTERNS
from convlib.sources.gguf.unread import unrestorable

PREFIX = "tokenizer.ggml."
# Real vocabularies stay well under these.
MAX_ENTRIES, MAX_PIECE = 1_000_000, 512
PADDING = re.compile(r"\[PAD[0-9]+\]")
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
# llama.cpp's other names for the rules in PATTERNS.
SAME_SPLITTING = {
    **dict.fromkeys(("llama3", "llama-v3", "dbrx", "smaug-bpe"), "llama-bpe"),
    **dict.fromkeys(("starcoder", "refact"), "smollm"),
    "deepseek-r1-qwen": "qwen2",
    "phi-2": "gpt-2",
}
# In llama.cpp these take a word that is in the vocabulary whole, and begin a text with BOS unless told not to.
LIKE_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "tekken")
# The publishers' tokenizers compose accents first. GGUF does not record that.
COMPOSED = ("qwen2", "qwen35", "seed-coder")
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}


@dataclass(frozen=True)
class Vocabulary:
    name: str
    """The file's."""
    header: Header

    def refusal(self, fault: str) -> ConvlibError:
        return unrestorable(self.name, fault)

    def array(self, key: str, kinds: tuple[str, ...]) -> list[Any]:
        value = self.header.metadata.get(PREFIX + key)
        if value is None or value.kind != "array" or value.items[0] not in kinds:
            raise self.refusal(f"has no array {PREFIX}{key} of {kinds[0]}")
        if value.items[1] > MAX_ENTRIES:
            raise self.refusal(f"has {value.items[1]:,} entries in {PREFIX}{key}, over {MAX_ENTRIES:,}")
        return value.decode()

    def per_token(self, key: str, kinds: tuple[str, ...]) -> list[Any]:
        values = self.array(key, kinds)
        if len(values) < len(self.texts):
            raise self.refusal(f"has fewer entries in {PREFIX}{key} than tokens")
        return values[: len(self.texts)]

    @cached_property
    def is_sentencepiece(self) -> bool:
        model = self.header.text(f"{PREFIX}model", "none")
        if model not in ("llama", "gpt2"):
            raise self.refusal(f"has {PREFIX}model = {model!r:.40}")
        return model == "llama"

    @cached_property
    def splitting(self) -> str:
        return self.header.text(f"{PREFIX}pre", "default")

    @cached_property
    def adds_space(self) -> bool:
        return self.is_sentencepiece and bool(self.header.get(f"{PREFIX}add_space_prefix", True))

    @cached_property
    def texts(self) -> list[str]:
        """Without the stand-ins for the embedding's spare rows."""
        texts = self.array("tokens", ("string",))
        while texts and PADDING.fullmatch(texts[-1]):
            texts.pop()
        if self.is_sentencepiece and not self.adds_space:
            # Converters spell Gemma's runs of spaces as llama.cpp looks for them, before it marks spaces.
            return [text if text.strip(" ") else text.replace(" ", SPACE_MARK) for text in texts]
        return texts

    @cached_property
    def kinds(self) -> list[int]:
        return self.per_token("token_type", ("i32", "u32"))

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = {text: id for id, text in enumerate(self.texts)}
        if len(ids) < len(self.texts):
            repeated = next(text for id, text in enumerate(self.texts) if ids[text] != id)
            raise self.refusal(f"lists the token {repeated!r:.40} twice")
        return ids

    @cached_property
    def added(self) -> list[int]:
        """The tokens that are matched whole."""
        whole = {*SPECIAL, TokenType.USER_DEFINED}
        return [id for id, kind in enumerate(self.kinds) if kind in whole and self.texts[id]]

    def id_of(self, key: str, default: int = -1) -> int | None:
        id = self.header.number(PREFIX + key, default)
        return id if 0 <= id < len(self.texts) else None

    @cached_property
    def roles(self) -> dict[str, int]:
        defaults = SENTENCEPIECE_IDS if self.is_sentencepiece else {}
        found = {role: self.id_of(f"{key}_token_id", defaults.get(role, -1)) for role, key in TOKEN_ROLES.items()}
        if found["eos"] is None:
            raise self.refusal(f"has no valid {PREFIX}eos_token_id")
        return {role: id for role, id in found.items() if id is not None}


def restored_tokenizer(name: str, header: Header) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files, and the ids that config.json and generation_config.json give."""
    vocabulary = Vocabulary(name, header)
    stages = _sentencepiece(vocabulary) if vocabulary.is_sentencepiece else _byte_level(vocabulary)
    document = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(vocabulary),
        "post_processor": _post_processor(vocabulary),
        **stages,
    }
    roles = vocabulary.roles
    # Naming a token here makes transformers match it whole, which would change how ordinary text is split.
    named = {role: id for role, id in roles.items() if role == "eos" or id in vocabulary.added}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{f"{role}_token": vocabulary.texts[id] for role, id in named.items()},
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    stops = _stops(vocabulary)
    ids = {
        "bos_token_id": roles.get("bos"),
        "eos_token_id": stops if len(stops) > 1 else stops[0],
        "pad_token_id": roles.get("pad"),
    }
    return {"tokenizer.json": msgspec.json.encode(document), "tokenizer_config.json": json_bytes(settings)}, ids


def _byte_level(vocabulary: Vocabulary) -> dict[str, Any]:
    splitting = SAME_SPLITTING.get(vocabulary.splitting, vocabulary.splitting)
    if splitting not in PATTERNS:
        raise vocabulary.refusal(f"splits text by rules that convlib lacks ({PREFIX}pre = {splitting!r:.40})")
    ids, merges = vocabulary.ids, vocabulary.array("merges", ("string",))
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise vocabulary.refusal(f"has the merge {merge!r:.40} of tokens that it lacks")
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in PATTERNS[splitting]
    ]
    return {
        "normalizer": {"type": "NFC"} if splitting in COMPOSED else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]},
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "ignore_merges": vocabulary.splitting in LIKE_LLAMA3, "vocab": ids, "merges": merges},
    }


def _sentencepiece(vocabulary: Vocabulary) -> dict[str, Any]:
    """GGUF does not say whether a space follows each special token. Phi-3 has one there, and Llama and Mistral none."""
    normalizer: Rule | None = MARK_SPACES
    pre_tokenizer = None
    decoders: list[Rule] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if vocabulary.adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if vocabulary.header.get("general.architecture") == "phi3":
            normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": SPACE_MARK}, MARK_SPACES]}
        else:
            normalizer = None
            pre_tokenizer = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False}
    unknown = vocabulary.roles.get("unk")
    model = {
        "type": "BPE",
        "unk_token": None if unknown is None else vocabulary.texts[unknown],
        "fuse_unk": True,
        "byte_fallback": True,
        "vocab": vocabulary.ids,
        "merges": list(_merges_by_score(vocabulary)),
    }
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder, "model": model}


def _merges_by_score(vocabulary: Vocabulary) -> Iterator[str]:
    """Every way to make a token of two others. SentencePiece joins first the pair whose token scores highest."""
    texts, ids, scores = vocabulary.texts, vocabulary.ids, vocabulary.per_token("scores", ("f32",))
    normal = [id for id, kind in enumerate(vocabulary.kinds) if kind == TokenType.NORMAL and " " not in texts[id]]
    if (longest := max((len(texts[id]) for id in normal), default=0)) > MAX_PIECE:
        raise vocabulary.refusal(f"has a token of {longest:,} characters, over {MAX_PIECE}")
    if len({scores[id] for id in normal}) == 1:
        # Without tokenizer.model, llama.cpp's converter writes no real scores. They follow the ids, but for spaces.
        scores = [-id if text.strip(SPACE_MARK) else -len(texts) for id, text in enumerate(texts)]
    for _, equals in groupby(sorted(normal, key=lambda id: -scores[id]), key=scores.__getitem__):
        cuts = ((texts[id][:at], texts[id][at:]) for id in equals for at in range(1, len(texts[id])))
        pairs = [(left, right) for left, right in cuts if left in ids and right in ids]
        # Among equals, transformers puts longer parts first.
        pairs.sort(key=lambda pair: (-len(pair[0]), -len(pair[1])))
        yield from map(" ".join, pairs)


def _added_tokens(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    # llama.cpp goes by the name, which its converter spells in a way that it misses for Phi-3.5.
    is_phi3 = bool(PHI3_NAME.search(vocabulary.header.text("general.name", ""))) or "<|placeholder1|>" in vocabulary.ids
    tokens = []
    for id in vocabulary.added:
        text = vocabulary.texts[id]
        tokens.append(
            {
                "id": id,
                "content": text,
                "single_word": False,
                "lstrip": False,
                "rstrip": is_phi3 and text not in PHI3_UNSTRIPPED,
                "normalized": vocabulary.is_sentencepiece and not text.strip(SPACE_MARK),
                "special": vocabulary.kinds[id] in SPECIAL,
            }
        )
    return tokens


def _post_processor(vocabulary: Vocabulary) -> Rule:
    by_default = {"bos": vocabulary.is_sentencepiece or vocabulary.splitting in LIKE_LLAMA3, "eos": False}
    around = {
        role: vocabulary.texts[vocabulary.roles[role]]
        for role, default in by_default.items()
        if role in vocabulary.roles and vocabulary.header.get(f"{PREFIX}add_{role}_token", default)
    }

    def template(sequence: str, type_id: int) -> list[Rule]:
        parts = {role: {"SpecialToken": {"id": text, "type_id": type_id}} for role, text in around.items()}
        parts["text"] = {"Sequence": {"id": sequence, "type_id": type_id}}
        return [parts[part] for part in ("bos", "text", "eos") if part in parts]

    special = {text: {"id": text, "ids": [vocabulary.ids[text]], "tokens": [text]} for text in around.values()}
    single, second = template("A", 0), template("B", 1)
    return {"type": "TemplateProcessing", "single": single, "pair": single + second, "special_tokens": special}


def _stops(vocabulary: Vocabulary) -> list[int]:
    """The tokens at which llama.cpp ends a reply."""
    known = [text for text in KNOWN_STOPS if text in vocabulary.ids]
    if "<|return|>" in known and "<|end|>" in known:
        # In gpt-oss it ends only the reasoning.
        known.remove("<|end|>")
    ids = [vocabulary.ids[text] for text in known if vocabulary.kinds[vocabulary.ids[text]] == TokenType.CONTROL]
    stated = [vocabulary.roles["eos"], *map(vocabulary.id_of, SPARE_STOP_KEYS)]
    return [id for id in dict.fromkeys([*stated, *ids]) if id is not None]
