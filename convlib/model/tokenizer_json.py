"""tokenizer.json, which can take 30 MB. Its vocabulary and merges are decoded only when asked for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from convlib.errors import ConvlibError
from convlib.files import SourceFile

T = TypeVar("T")
TokenId = Annotated[int, Meta(ge=0)]
Rule = dict[str, Any]
"""One normalizer, pre-tokenizer, post-processor or decoder."""

MERGES_AT_ONCE = 2_000
BYTE_LEVEL_SPACE = "\u0120"
SPACE_MARK = "\u2581"
"""SentencePiece's spelling of a space."""


class AddedToken(Struct, frozen=True):
    content: str
    id: TokenId = 0
    special: bool = False
    rstrip: bool = False


class _Model(Struct):
    type: str = "BPE"
    vocab: Raw = Raw(b"{}")
    merges: Raw = Raw(b"[]")
    byte_fallback: bool | None = None
    ignore_merges: bool | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Document(Struct):
    model: _Model
    added_tokens: list[AddedToken] = []
    normalizer: Rule | None = None
    pre_tokenizer: Rule | None = None
    post_processor: Rule | None = None
    decoder: Rule | None = None


@dataclass(frozen=True)
class TokenizerJson:
    name: str
    model: _Model
    added_tokens: list[AddedToken]
    normalizers: list[Rule]
    pre_tokenizers: list[Rule]
    post_processors: list[Rule]
    decoders: list[Rule]

    @cached_property
    def vocab(self) -> dict[str, int]:
        """Without the added tokens, unless the file lists them here too."""
        stored = decoded(self.name, self.model.vocab, dict[str, TokenId] | list[tuple[str, float]])
        # A Unigram model lists its pieces in order, each with a score.
        return stored if isinstance(stored, dict) else {piece: id for id, (piece, _) in enumerate(stored)}

    @cached_property
    def ids(self) -> dict[str, int]:
        """Every token, the added ones too."""
        return self.vocab | {token.content: token.id for token in self.added_tokens}

    @property
    def is_byte_level(self) -> bool:
        """Whether text is spelt in GPT-2's alphabet of bytes before it is looked up."""
        return any(rule.get("type") == "ByteLevel" for rule in self.pre_tokenizers)

    def count_starting(self, letter: str) -> int:
        """About how many tokens start with a letter. It is counted in the text, since decoding takes long."""
        spellings = {json.dumps(letter, ensure_ascii=escaped)[:-1] for escaped in (False, True)}
        text = bytes(self.model.vocab)
        return sum(text.count(spelling.encode()) for spelling in spellings)

    def merge_lines(self) -> Iterator[str]:
        """Each merge as "left right", whichever way the file stores it."""
        for merge in self.merges():
            if isinstance(merge, str):
                yield merge
            else:
                yield f"{merge[0].replace(' ', BYTE_LEVEL_SPACE)} {merge[1].replace(' ', BYTE_LEVEL_SPACE)}"

    def merges(self) -> Iterator[str | tuple[str, str]]:
        # Half a million pairs as Python objects would take 100 MB.
        stored = decoded(self.name, self.model.merges, list[Raw])
        for start in range(0, len(stored), MERGES_AT_ONCE):
            batch = b"[%b]" % b",".join(stored[start : start + MERGES_AT_ONCE])
            yield from decoded(self.name, batch, list[str | tuple[str, str]])


def read_tokenizer(file: SourceFile) -> TokenizerJson:
    document = read_typed(file, _Document)
    return TokenizerJson(
        file.name,
        document.model,
        document.added_tokens,
        _rules(file.name, document.normalizer, "normalizers"),
        _rules(file.name, document.pre_tokenizer, "pretokenizers"),
        _rules(file.name, document.post_processor, "processors"),
        _rules(file.name, document.decoder, "decoders"),
    )


def read_typed(file: SourceFile, kind: type[T]) -> T:
    data = file.read()
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, errors="replace").encode()
    return decoded(file.name, data, kind)


def decoded(name: str, data: bytes | Raw, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConvlibError(f"{name} is malformed: {error}. Download it again.") from None


def _rules(name: str, rule: Rule | None, inner: str) -> list[Rule]:
    """A stage of the tokenizer as a flat list, however its sequences nest."""
    if rule is None or rule.get("type") != "Sequence":
        return [rule] if rule else []
    children = decoded(name, msgspec.json.encode(rule.get(inner)), list[Rule])
    return [leaf for child in children for leaf in _rules(name, child, inner)]
