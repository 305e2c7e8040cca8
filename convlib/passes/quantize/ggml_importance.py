"""An imatrix beside a model in GGUF's names: that it was made for the model, and what a file records of it."""

from collections.abc import Mapping
from pathlib import Path

from convlib.errors import some
from convlib.formats.gguf import Value, string, u32
from convlib.passes.quantize.ggml_presets import Traits
from convlib.passes.quantize.ggml_roles import is_matrix, layer_of
from convlib.sources.imatrix import Imatrix, read_imatrix
from convlib.tensor.base import Shape


def matching_imatrix(path: Path, shapes: Mapping[str, Shape], traits: Traits) -> Imatrix:
    imatrix = read_imatrix(path)
    matrices = [name for name, shape in shapes.items() if is_matrix(name, shape, traits.architecture)]
    drafts = range(traits.layers - traits.draft_layers, traits.layers)
    imatrix.check_covers(name for name in matrices if layer_of(name) not in drafts or name in imatrix.importance)
    for name in matrices:
        imatrix.for_weight(name, shapes[name])
    in_layers = (name for name in imatrix.importance if layer_of(name) is not None)
    if strays := [name for name in in_layers if name not in shapes]:
        raise imatrix.mismatch(f"this one has no {some(strays, 3)}")
    return imatrix


def imatrix_metadata(imatrix: Imatrix) -> dict[str, Value]:
    # llama-quantize records the path as typed. Outputs get published, so only the name is kept.
    metadata = {"quantize.imatrix.file": string(imatrix.name)}
    if imatrix.dataset is not None:
        metadata["quantize.imatrix.dataset"] = string(imatrix.dataset)
    metadata["quantize.imatrix.entries_count"] = u32(len(imatrix.importance))
    if imatrix.chunks > 0:
        metadata["quantize.imatrix.chunks_count"] = u32(imatrix.chunks)
    return metadata
