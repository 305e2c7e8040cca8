"""A GGUF file, or a set of splits, read from its headers. `restoring` gives it Hugging Face's form."""

from collections.abc import Iterable, Mapping

from convlib.errors import ConvlibError, some
from convlib.files import SourceFile
from convlib.formats.gguf import GgufTensor, Header
from convlib.formats.gguf.names import SPLIT, is_gguf, split_name
from convlib.formats.gguf.reading import cached_header
from convlib.formats.safetensors import Incomplete
from convlib.model import Model, Origin

COMPANIONS = ("mmproj", "imatrix")
"""Words in the names of the files that are published beside a model."""


def gguf_models(paths: Iterable[str]) -> list[str]:
    """One path for each model among the files, by their names alone."""
    models: dict[str, str] = {}
    for path in sorted(filter(is_gguf, paths)):
        split = SPLIT.fullmatch(path)
        models.setdefault(f"{split['stem']}/{split['count']}" if split else path, path)
    found = list(models.values())
    # A model that was quantized with an imatrix may say so in its name.
    return [path for path in found if not any(word in path.lower() for word in COMPANIONS)] or found


def read_gguf(origin: Origin, listing: Mapping[str, SourceFile], path: str) -> Model:
    """The model as stored, under llama.cpp's names. `path` is its file in the listing, or any of its splits."""
    files = [listing[split] for split in _splits(origin, listing, path)]
    header = _joined(files)
    _check_is_model(files[0].name, header)
    tensors = {name: tensor.data for name, tensor in header.tensors.items()}
    return Model(origin, config={}, tensors=tensors, files={}, weight_files=tuple(files), gguf=header)


def _splits(origin: Origin, listing: Mapping[str, SourceFile], path: str) -> list[str]:
    """As in llama.cpp, splits find each other by name."""
    count = cached_header(listing[path]).number("split.count", 1)
    if count <= 1:
        return [path]
    named = SPLIT.fullmatch(path)
    if not named or int(named["count"]) != count:
        raise ConvlibError(
            f"{path} is one of {count:,} splits, which find each other by names such as "
            f"{split_name('model', 1, count)}. Give the files their names back."
        )
    paths = [split_name(named["stem"], number, count, named["suffix"]) for number in range(1, count + 1)]
    if missing := [split for split in paths if split not in listing]:
        raise Incomplete(f"{origin.name} lacks {some(missing, 3)}. Download all {count:,} splits into one folder.")
    return paths


def _joined(files: list[SourceFile]) -> Header:
    """The header that the set would have as one file."""
    first = cached_header(files[0])
    tensors: dict[str, GgufTensor] = {}
    for number, file in enumerate(files):
        header = cached_header(file) if number else first
        if header.number("split.no", 0) != number or header.tensors.keys() & tensors.keys():
            raise ConvlibError(f"{file.name} is not split {number + 1} of this set. Download it again.")
        tensors |= header.tensors
    if (expected := first.number("split.tensors.count", len(tensors))) != len(tensors):
        raise ConvlibError(
            f"{files[0].name} counts {expected:,} tensors, and its splits hold {len(tensors):,}. Download them again."
        )
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return Header(first.version, metadata, tensors)


def _check_is_model(name: str, header: Header) -> None:
    kind, architecture = header.text("general.type", "model"), header.text("general.architecture", "")
    if kind == "imatrix":
        raise ConvlibError(f"{name} is an importance matrix. Give it as `imatrix`, and the model as the source.")
    if kind == "adapter":
        raise ConvlibError(
            f"{name} is a LoRA for llama.cpp's --lora, which convlib does not read. "
            "Give the base model as the source, and the adapter that PEFT or mlx-lm saved as `adapters`."
        )
    if kind == "mmproj" or architecture == "clip":
        raise ConvlibError(
            f"{name} is a projector for images or sound. Convert the language model's file, and use this one as it is."
        )
    if not architecture or architecture == "controlvector":
        raise ConvlibError(f"{name} is not a model, by its general.architecture. Give the model's own file.")
    if not header.tensors:
        raise ConvlibError(f"{name} holds no tensors. Give the file that has the weights.")
