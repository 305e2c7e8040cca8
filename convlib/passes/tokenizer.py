"""Refusing a tokenizer.json whose rules do not fit its own vocabulary, for every target alike.

Some releases of transformers 5 rebuild a tokenizer from its class, whatever the file says, and save the result. A
byte-level vocabulary under LlamaTokenizer so gets SentencePiece's rules, and then drops every space without an error.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convlib.cache import remembered
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.model.tokenizer_json import BYTE_LEVEL_SPACE, SPACE_MARK, Rule, TokenizerJson, read_tokenizer

TOKENIZER = "tokenizer.json"
STYLES = {BYTE_LEVEL_SPACE: "byte-level", SPACE_MARK: "SentencePiece's"}
"""By how they spell a space."""


def check_tokenizer(files: Mapping[str, SourceFile], remedy: str) -> None:
    if TOKENIZER in files and (misfit := look_up("misfit", _misfit, files[TOKENIZER])):
        raise ConvlibError(
            f"{TOKENIZER} {misfit}, so text would lose its spaces. transformers 5 saves some tokenizers so. {remedy}"
        )


def look_up(question: object, answer: Callable[..., Any], *files: SourceFile) -> Any:
    """`answer` is given each file's tokenizer, and returns JSON. That is cached, since they are slow to read."""

    def compute() -> bytes:
        return json.dumps(answer(*map(read_tokenizer, files))).encode()

    identities = [file.identity for file in files]
    return json.loads(remembered("tokenizer", (question, identities), compute) if all(identities) else compute())


def _misfit(tokenizer: TokenizerJson) -> str | None:
    stages = {"splits": [*tokenizer.normalizers, *tokenizer.pre_tokenizers], "decodes": tokenizer.decoders}
    counts = {space: tokenizer.count_starting(space) for space in STYLES}
    spelt = max(counts, key=counts.__getitem__)
    for verb, rules in stages.items():
        spaces = _spaces(rules)
        if counts[spelt] and spaces and spelt not in spaces:
            return f"{verb} text by {STYLES[spaces.pop()]} rules, but its vocabulary is {STYLES[spelt]}"
    return None


def _spaces(rules: Sequence[Rule]) -> set[str]:
    """The spellings of a space that the rules write or read."""
    spaces = set()
    for rule in rules:
        # Metaspace has a replacement. Replace has the mark as its content when it splits, else as its pattern.
        writes_mark = SPACE_MARK in (rule.get("replacement"), rule.get("content"))
        if writes_mark or rule.get("pattern") == {"String": SPACE_MARK}:
            spaces.add(SPACE_MARK)
        elif rule.get("type") == "ByteLevel":
            spaces.add(BYTE_LEVEL_SPACE)
    return spaces
