"""One GGUF file, or llama.cpp's set of split files, and their names."""

import glob
import re
from collections.abc import Mapping

from convlib.artifact import Artifact
from convlib.errors import ConvlibError
from convlib.formats.gguf import GgufTensor, Metadata, file_parts, scalar
from convlib.formats.gguf.names import ANY_SPLIT, split_name
from convlib.formats.shards import cut_shards
from convlib.tensor.base import Tensor

# The three keys of a split, and the fixed start of its header.
SPLIT_HEADER = 256
MAX_NAME_CHARACTERS = 100
# With a preset and a split's number, a name stays under 200 bytes. File systems allow 255.
MAX_NAME_BYTES = 165


def check_file_name(name: str) -> None:
    if not name.endswith(".gguf") or name.startswith(".") or "/" in name or not name.isprintable():
        raise ConvlibError(f"file_name must be a name such as model.gguf, not {name!r:.60}. `output` gives the folder.")
    if len(name.encode()) > MAX_NAME_BYTES:
        raise ConvlibError(f"file_name takes {len(name.encode()):,} bytes, and may take {MAX_NAME_BYTES}. Shorten it.")


def chosen_stem(file_name: str, preset: str) -> str:
    """The preset can be spelt as for llama.cpp's converter."""
    return file_name.removesuffix(".gguf").replace("{ftype}", preset.lower()).replace("{FTYPE}", preset)


def safe_name(name: str) -> str:
    plain = re.sub(r"[^\w.-]+", "-", name).strip(".-")[:MAX_NAME_CHARACTERS]
    return plain.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or "model"


def own_files(stem: str) -> list[str]:
    """Patterns for the file and for its splits, however many an earlier build made."""
    return [glob.escape(stem) + ".gguf", glob.escape(stem) + ANY_SPLIT]


def gguf_files(
    stem: str, metadata: Metadata, tensors: Mapping[str, GgufTensor], weights: Mapping[str, Tensor], limit: int | None
) -> list[Artifact]:
    """The file to open comes first. `weights` are the tensors before encoding.

    Splits are cut by those, so that a changed rule moves no boundary. The first split holds the metadata alone,
    so that a changed template rewrites no other.
    """
    whole = Artifact(f"{stem}.gguf", file_parts(metadata, tensors, _piece))
    if limit is None or whole.size <= limit:
        return [whole]
    larger = {
        name: max(weights.get(name, tensor.data), tensor.data, key=lambda it: it.nbytes)
        for name, tensor in tensors.items()
    }
    splits = [[], *cut_shards(larger, limit - SPLIT_HEADER)]
    totals = {"split.count": scalar("u16", len(splits)), "split.tensors.count": scalar("i32", len(tensors))}
    files = []
    for number, names in enumerate(splits):
        keys = {**({} if number else metadata), "split.no": scalar("u16", number), **totals}
        parts = file_parts(keys, {name: tensors[name] for name in names}, _piece)
        files.append(Artifact(split_name(stem, number + 1, len(splits)), parts, last=not number))
    return files


def _piece(name: str) -> str:
    """A task for each layer, one for the embedding, and one for the rest."""
    if name.startswith("blk."):
        return ".".join(name.split(".")[:2])
    return "token_embd" if name.startswith("token_embd") else "output"
