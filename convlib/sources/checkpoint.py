"""Reading a listing of files into a Model, from headers alone. Where the files lie is the caller's business."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, TypeVar

from convlib.errors import ConvlibError, some
from convlib.files import SourceFile
from convlib.formats.safetensors import Header, Incomplete, read_header
from convlib.formats.shards import INDEX
from convlib.model import Model, Origin
from convlib.tensor.stored import Stored

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
IN_PROGRESS = (".incomplete", ".part", ".partial", ".aria2", ".crdownload", ".tmp")
# Weights in any format, their indexes, and downloads in progress.
NOT_SIDE_FILES = (
    *PICKLES,
    *(".safetensors", ".index.json", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".npz", ".tflite"),
    *(*IN_PROGRESS, ".lock"),
)
SIDE_FOLDERS = ("additional_chat_templates", "1_Pooling")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapters.safetensors")
USUAL_FILES = re.compile(
    r"(\w+_)?config\.json|(tokenizer|spiece|vocab|merges|tekken|added_tokens|special_tokens_map|chat_template)\.\w+"
    r"|quantization\.json|model_info\.json|additional_chat_templates/.*|(LICENSE|NOTICE|USE_POLICY|USAGE_POLICY)[\w.]*"
)
SHARD_NAME = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.safetensors")
File = TypeVar("File", bound=SourceFile)


def is_side_file(path: str) -> bool:
    parts = PurePosixPath(path).parts
    placed = len(parts) == 1 or (len(parts) == 2 and parts[0] in SIDE_FOLDERS)
    return placed and not parts[-1].startswith(".") and not path.endswith(NOT_SIDE_FILES) and path != "config.json"


def one_file(name: str, listing: Mapping[str, File]) -> dict[str, File]:
    """The listing for a checkpoint of one file, which takes config and side files from its folder."""
    # The folder may be Downloads, and the output may be published, so only a model's usual files go along.
    usual = (path for path in listing if USUAL_FILES.fullmatch(path))
    beside = {path: listing[path] for path in usual if is_side_file(path) or path == "config.json"}
    beside.pop(name, None)
    return beside | {name if name.endswith(PICKLES) else "model.safetensors": listing[name]}


def stays_inside(path: str) -> bool:
    return "\0" not in path and not path.startswith("/") and ".." not in path.split("/")


def read_checkpoint(
    origin: Origin,
    listing: Mapping[str, SourceFile],
    read_headers: Callable[[list[Any]], Iterable[Header]] = lambda files: map(read_header, files),
) -> Model:
    """`listing` holds the files by relative path."""
    weight_map = read_index(listing)
    paths = sorted(expected_paths(origin, listing, weight_map))
    if missing := [path for path in paths if path not in listing]:
        raise Incomplete(f"{origin.name} lacks {some(missing)}. Download it, or set `wait` if it is on its way.")
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for path, header in zip(paths, read_headers([listing[path] for path in paths]), strict=True):
        if repeated := sorted(header.tensors.keys() & tensors.keys()):
            other = tensors[repeated[0]].file.name
            raise ConvlibError(f"{repeated[0]} is in both {other} and {path}. Remove the file that does not belong.")
        tensors |= header.tensors
        metadata |= header.metadata
    for name, path in weight_map.items():
        if name not in tensors:
            raise ConvlibError(f"The index puts {name} in {path}, which does not hold it. Download both again.")
    if not tensors:
        raise ConvlibError(f"{origin.name} holds no tensors. Save or download it again.")
    strays = sorted(path for path in listing if path.endswith(".safetensors") and "/" not in path and path not in paths)
    return Model(
        origin,
        config=listing["config.json"].read_json() if "config.json" in listing else {},
        tensors=tensors,
        files={path: listing[path] for path in sorted(listing) if is_side_file(path)},
        weight_files=tuple(listing[path] for path in paths),
        metadata=metadata,
        notes=(f"Not part of the checkpoint, so not read: {some(strays)}.",) if strays else (),
    )


def read_index(listing: Mapping[str, SourceFile]) -> dict[str, str]:
    """Each tensor's file, or nothing if there is no index."""
    indexes = sorted(path for path in listing if path.endswith(".safetensors.index.json") and "/" not in path)
    if not indexes:
        return {}
    if INDEX not in indexes and len(indexes) > 1:
        raise ConvlibError(f"There are several indexes: {some(indexes)}. Keep the one to convert.")
    index = INDEX if INDEX in indexes else indexes[0]
    weight_map = listing[index].read_json().get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(path, str) for path in weight_map.values()):
        raise ConvlibError(f"{index} has no weight_map of tensor names to files. Download it again.")
    for path, name in {path: name for name, path in weight_map.items()}.items():
        if not stays_inside(path):
            raise ConvlibError(f"{index} puts {name} in {path!r}, outside the model's folder, which is not read.")
    return {name: path.removeprefix("./") for name, path in weight_map.items()}


def expected_paths(origin: Origin, listing: Mapping[str, object], weight_map: Mapping[str, str]) -> set[str]:
    """The files that make up the checkpoint, whether or not they are there."""
    if weight_map:
        return set(weight_map.values())
    found = {path for path in listing if path.endswith(".safetensors") and "/" not in path}
    if not found:
        if pickles := sorted(path for path in listing if path.endswith(PICKLES)):
            raise ConvlibError(
                f"{origin.name} has only pickled weights ({some(pickles, 2)}), which can run code and are not read. "
                "Load it in transformers and call save_pretrained to get safetensors."
            )
        raise Incomplete(f"{origin.name} holds no .safetensors file. Give the folder that has the weights.")
    # Loaders read model*.safetensors alone, so a consolidated copy or an adapter beside them is not part of it.
    found = {path for path in found if path.startswith("model")} or found & set(ADAPTER_WEIGHTS) or found
    for stem, width, total in {(m[1], len(m[2]), m[3]) for m in map(SHARD_NAME.fullmatch, found) if m}:
        names = [f"{stem}-{n:0{width}d}-of-{total}.safetensors" for n in range(min(int(total), 100_000) + 1)]
        # Some sets count from 0, and end at the total or one before it.
        found.update(names[:-1] if names[0] in found else names[1:])
    return found
