"""tokenizer.gguf: the vocabulary without its added tokens, and the merges."""

import struct

from convlib.cache import remembered
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.gguf import header_bytes, string, strings, u32, u64
from convlib.model import Model
from convlib.model.config import setting
from convlib.model.tokenizer_json import read_tokenizer
from convlib.passes.adapters.tokenizer import special_token, token_id

VERSION = 1
"""Raise it when the file's bytes change, so that cached ones are dropped."""
COUNTS = struct.Struct("<QQ")


def tokenizer_file(model: Model) -> tuple[bytes, dict[str, int]]:
    """The file, and the numbers that kimodo.cpp has compiled in."""
    if not (file := model.files.get("tokenizer.json")):
        raise ConvlibError(
            f"{model.origin.name} has no tokenizer.json, which a bundle needs. Put it beside the weights."
        )
    token = special_token(model.files, "bos_token")
    start = token_id(model.files, token) if token else setting(model.config, "bos_token_id", int)
    key = (VERSION, file.identity, start)
    made = remembered("llm2vec-tokenizer", key, lambda: _make(file, start)) if file.identity else _make(file, start)
    tokens, merges = COUNTS.unpack_from(made)
    return made[COUNTS.size :], {"tokens": tokens, "merges": merges, "bos_token_id": start}


def _make(file: SourceFile, start: int) -> bytes:
    """The counts of tokens and merges, then the file."""
    tokenizer = read_tokenizer(file)
    if tokenizer.model.type != "BPE" or all(step.get("type") != "ByteLevel" for step in tokenizer.pre_tokenizers):
        raise ConvlibError(
            f"{file.name} is not a byte-level BPE tokenizer like Llama 3's, the one kind a bundle holds."
        )
    vocabulary = tokenizer.vocab
    if sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise ConvlibError(
            f"The ids in {file.name} have gaps or repeats, which a bundle cannot hold. Download it again."
        )
    merges = strings(tokenizer.merge_lines())
    metadata = {
        "general.architecture": string("kimodo-llm2vec-tokenizer"),
        "kimodo.format_version": u64(1),
        "kimodo.tokenizer": string("llama3-byte-bpe"),
        "kimodo.vocab_size": u32(len(vocabulary)),
        "kimodo.bos_token_id": u32(start),
        "kimodo.tokenizer.tokens": strings(sorted(vocabulary, key=vocabulary.__getitem__)),
        "kimodo.tokenizer.merges": merges,
    }
    return COUNTS.pack(len(vocabulary), merges.items[1]) + header_bytes(metadata, {})
