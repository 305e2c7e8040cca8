"""One GGUF file, or llama.cpp's set of split files."""

from collections.abc import Mapping

from convlib.artifact import Artifact
from convlib.formats.gguf import GgufTensor, Metadata, file_parts, scalar
from convlib.formats.shards import cut_shards
from convlib.tensor.base import Tensor

# The three keys of a split, and the fixed start of its header.
SPLIT_HEADER = 256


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
    larger = {name: max(weights[name], tensor.data, key=lambda it: it.nbytes) for name, tensor in tensors.items()}
    splits = [[], *cut_shards(larger, limit - SPLIT_HEADER)]
    totals = {"split.count": scalar("u16", len(splits)), "split.tensors.count": scalar("i32", len(tensors))}
    files = []
    for number, names in enumerate(splits):
        keys = {**({} if number else metadata), "split.no": scalar("u16", number), **totals}
        parts = file_parts(keys, {name: tensors[name] for name in names}, _piece)
        files.append(Artifact(f"{stem}-{number + 1:05d}-of-{len(splits):05d}.gguf", parts, last=not number))
    return files


def _piece(name: str) -> str:
    """A task for each layer, one for the embedding, and one for the rest."""
    if name.startswith("blk."):
        return ".".join(name.split(".")[:2])
    return "token_embd" if name.startswith("token_embd") else "output"
