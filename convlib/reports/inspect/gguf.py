"""The contents of a GGUF file, with the other files of its split."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.gguf import TYPES, Header, read_header
from convlib.formats.safetensors import Incomplete
from convlib.formats.shards import layer_order
from convlib.reports.inspect.contents import Contents, Module, TensorInfo
from convlib.sources.checkpoint import Reading
from convlib.sources.quantized.schemes import Scheme

FACTS = {
    "layers": "block_count",
    "hidden": "embedding_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "experts": "expert_count",
    "active_experts": "expert_used_count",
    "context": "context_length",
}


class Padded(SourceFile):
    """A file that was cut short, made endless, so that its header can be read."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.name, self.size, self.identity = file, file.name, 1 << 62, None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        held = max(0, min(len(buffer), self.file.size - offset))
        # A header that runs into the padding finds lengths too great to be true.
        buffer[:] = (self.file.read(offset, held) if held else b"").ljust(len(buffer), b"\xff")


def gguf_contents(source: str, reading: Reading) -> Contents:
    """A projector or an importance matrix is shown too, though it cannot be converted."""
    problems = [str(fault.error) for fault in reading.faults if isinstance(fault.error, Incomplete)]
    paths = reading.weights.paths if reading.weights else ()
    files = {file.name: file for file in map(reading.listing.find, paths) if file}
    headers = {name: header for name, file in files.items() if (header := _header(file, problems))}
    if not headers:
        raise ConvlibError(problems[-1])
    first = next(iter(headers.values()))
    placed = [(name, tensor, file) for file, header in headers.items() for name, tensor in header.tensors.items()]
    placed.sort(key=lambda item: layer_order(item[0]))
    entries = [TensorInfo(name, t.shape, t.type, t.data.nbytes, file, math.prod(t.shape)) for name, t, file in placed]
    modules = [
        Module(entry.name.removesuffix(".weight"), _scheme(entry.dtype), entry.parameters, entry.bytes)
        for entry in entries
        if TYPES[entry.dtype].block_size > 1
    ]
    facts = _facts(first)
    problems = list(dict.fromkeys(problems)) or list(_disagreements(first, facts, entries))
    sizes = {name: file.size for name, file in files.items()}
    return Contents(source, f"GGUF version {first.version}", facts, sizes, entries, modules, problems)


def _header(file: SourceFile, problems: list[str]) -> Header | None:
    try:
        return read_header(file)
    except ConvlibError as error:
        problems.append(str(error))
        if not isinstance(error, Incomplete):
            return None
    try:
        return read_header(Padded(file))
    except ConvlibError:
        return None


def _scheme(type: str) -> Scheme:
    kind = TYPES[type]
    return Scheme(
        "GGUF", type, 8 * kind.block_bytes // kind.block_size, kind.block_size, f"blocks of {kind.block_size}"
    )


def _facts(header: Header) -> dict[str, Any]:
    def single(key: str) -> Any:
        return header.get(key) if key in header.metadata and header.metadata[key].kind != "array" else None

    architecture, tokens = single("general.architecture"), header.metadata.get("tokenizer.ggml.tokens")
    facts = {
        "type": architecture,
        "role": single("general.type") if single("general.type") != "model" else None,
        **{fact: single(f"{architecture}.{key}") for fact, key in FACTS.items()},
        "vocabulary": tokens.items[1] if tokens and tokens.kind == "array" else None,
    }
    return {fact: value for fact, value in facts.items() if type(value) in (str, int)}


def _disagreements(header: Header, facts: Mapping[str, Any], entries: list[TensorInfo]) -> Iterator[str]:
    remedy = "Convert or download the model again."
    names = {entry.name: entry for entry in entries}
    if len(names) != len(entries):
        yield f"Some tensors are in more than one file of the split. {remedy}"
    if (stated := header.get("split.tensors.count", len(entries))) != len(entries):
        yield f"split.tensors.count is {stated!r:.20}, but the files hold {len(entries):,} tensors. {remedy}"
    layers = {match[1] for name in names if (match := re.match(r"blk\.([0-9]+)\.", name))}
    if layers and "role" not in facts and facts.get("layers", len(layers)) != len(layers):
        yield f"block_count is {facts['layers']!r:.20}, but there are weights for {len(layers):,} layers. {remedy}"
    if (embedding := names.get("token_embd.weight")) and len(embedding.shape) == 2:
        stated = [facts.get("vocabulary", embedding.shape[0]), facts.get("hidden", embedding.shape[1])]
        if stated != list(embedding.shape):
            yield f"token_embd.weight has the shape {list(embedding.shape)}, but the metadata gives {stated}. {remedy}"
