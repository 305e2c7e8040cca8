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
Step = dict[str, Any]

MERGES_AT_ONCE = 2_000
BYTE_LEVEL_SPACE = "\u0120"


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
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


@dataclass(frozen=True)
class TokenizerJson:
    name: str
    model: _Model
    added_tokens: list[AddedToken]
    normalizers: list[Step]
    pre_tokenizers: list[Step]
    post_processors: list[Step]

    @cached_property
    def vocab(self) -> dict[str, int]:
        """Without the added tokens, unless the file lists them here too."""
        return decoded(self.name, self.model.vocab, dict[str, TokenId])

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
        _steps(file.name, document.normalizer, "normalizers"),
        _steps(file.name, document.pre_tokenizer, "pretokenizers"),
        _steps(file.name, document.post_processor, "processors"),
    )


def read_typed(file: SourceFile, kind: type[T]) -> T:
    data = file.read()
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, errors="replace").encode()
    return decoded(file.name, data, kind)


def decoded(name: str, data: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConvlibError(f"{name} is malformed: {error}. Download it again.") from None


def _steps(name: str, step: Step | None, inner: str) -> list[Step]:
    """A stage of the tokenizer as a flat list, however its sequences nest."""
    if step is None or step.get("type") != "Sequence":
        return [step] if step else []
    children = decoded(name, msgspec.json.encode(step.get(inner)), list[Step])
    return [leaf for child in children for leaf in _steps(name, child, inner)]
