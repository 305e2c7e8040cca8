"""A GGUF as Hugging Face would hold it: its names and layout, config.json, the tokenizer and the chat templates.

The result computes what the file does, or the file is refused.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
from xxhash import xxh3_128

from convlib.artifact import json_bytes
from convlib.cache import remembered
from convlib.formats.gguf import TYPES, Header
from convlib.formats.gguf.sampling import GENERATION, sampling_settings
from convlib.model import Model
from convlib.model.llama_cpp import POOLING_MODES
from convlib.sources.edited import EditedFile
from convlib.sources.gguf.config import restored_config
from convlib.sources.gguf.unread import Unread, unread
from convlib.sources.gguf.weights import restored_weights
from convlib.tensor.dtypes import FLOATS, LONG_NAMES

VERSION = 1
"""Raise it when the same keys give another tokenizer, so that cached ones are not used."""
TEMPLATE_KEY = re.compile(r"tokenizer\.chat_template(?:\.(\w{1,100}))?", re.ASCII)
DRAWING = {"temperature", "top_p", "top_k", "min_p"}
# Their activations pass the range of F16 in transformers.
NEED_RANGE = ("gemma3", "gpt-oss")


def restored(model: Model) -> Model:
    """For a model from `read_gguf`."""
    header = model.gguf
    assert header
    source = unread(model.weight_files[0].name, header)
    config, widths = restored_config(source)
    files = _pooling_files(source, widths.hidden)
    embedding = header.tensors.get("token_embd.weight")
    config["vocab_size"] = embedding.shape[0] if embedding and embedding.shape else 0
    tensors = restored_weights(source, config, widths)
    source.check_empty()

    tokenizer_files, ids = _tokenizer(source.name, header)
    _check_tokens_have_rows(source, header, config["vocab_size"])
    files |= tokenizer_files | _templates(header) | {GENERATION: _generation_config(header, ids)}
    sizes = _sizes_by_type(header)
    return replace(
        model,
        config={**config, **ids, "torch_dtype": _running_dtype(sizes, source.architecture)},
        tensors=tensors,
        files={**model.files, **{path: EditedFile(path, content) for path, content in sorted(files.items())}},
        notes=(*model.notes, *_notes(source.name, sizes)),
    )


def _tokenizer(name: str, header: Header) -> tuple[dict[str, bytes], dict[str, Any]]:
    def restore() -> bytes:
        from convlib.sources.gguf.tokenizer import restored_tokenizer

        return msgspec.msgpack.encode(restored_tokenizer(name, header))

    digest = xxh3_128()
    for key, value in header.metadata.items():
        if key.startswith(("tokenizer.ggml.", "general.name", "general.architecture")):
            digest.update(f"{key} {value.kind}".encode())
            digest.update(value.data)
    return msgspec.msgpack.decode(remembered("gguf-tokenizer", (VERSION, digest.hexdigest()), restore))


def _check_tokens_have_rows(source: Unread, header: Header, rows: int) -> None:
    _, tokens = header.metadata["tokenizer.ggml.tokens"].items
    if tokens > rows:
        raise source.refusal(f"has {tokens:,} tokens, and an embedding of {rows:,} rows")


def _templates(header: Header) -> dict[str, bytes]:
    files = {}
    for match in filter(None, map(TEMPLATE_KEY.fullmatch, header.metadata)):
        path = f"additional_chat_templates/{match[1]}.jinja" if match[1] else "chat_template.jinja"
        files[path] = header.text(match[0], "").encode()
    return files


def _generation_config(header: Header, ids: Mapping[str, Any]) -> bytes:
    settings = sampling_settings(header.metadata)
    if settings.keys() & DRAWING and settings.get("temperature") != 0:
        settings["do_sample"] = True
    return json_bytes({key: id for key, id in ids.items() if id is not None} | settings)


def _pooling_files(source: Unread, width: int) -> dict[str, bytes]:
    """What makes an embedding model of it for sentence-transformers."""
    number = source.count("pooling_type", 0)
    if not number:
        return {}
    flags = {f"pooling_mode_{flag}": mode == number for mode, flag in POOLING_MODES.values()}
    if not any(flags.values()):
        raise source.refusal(f"has {source.architecture}.pooling_type = {number}")
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    pooling = {"word_embedding_dimension": width, **flags}
    return {"modules.json": json_bytes(modules), "1_Pooling/config.json": json_bytes(pooling)}


def _sizes_by_type(header: Header) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for tensor in header.tensors.values():
        sizes[tensor.type] += tensor.data.nbytes // TYPES[tensor.type].block_bytes * TYPES[tensor.type].block_size
    return sizes


def _running_dtype(sizes: Counter[str], architecture: str) -> str:
    """The type that loaders compute in, and that MLX stores. A quantized file does not say what it was."""
    ((commonest, _),) = sizes.most_common(1)
    overflows = commonest == "F16" and architecture in NEED_RANGE
    return LONG_NAMES[commonest if commonest in FLOATS and not overflows else "BF16"]


def _notes(name: str, sizes: Counter[str]) -> list[str]:
    # gpt-oss was trained in MXFP4.
    lossy = [type for type, _ in sizes.most_common() if type not in (*FLOATS, "MXFP4")]
    return [f"{name} is already quantized ({', '.join(lossy)}), so precision was already lost."] if lossy else []
