"""Which of a folder's safetensors files make up its checkpoint. Where loaders would differ, the user must choose."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from convlib.errors import ConvlibError, some
from convlib.files import SourceFile
from convlib.formats.safetensors import MAX_TENSORS, Incomplete
from convlib.sources import kinds
from convlib.sources.checking import checked
from convlib.sources.listing import Listing, stays_inside

MODEL = "model"
# PEFT's, then mlx-lm's.
ADAPTERS = ("adapter_model", "adapters")
CHOSEN_BY_CONFIG = "transformers_weights"
MOST_SHARDS = 100_000

# A variant such as .fp16 goes before the shard's number, or in older sets after it.
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]+)-of-(?P<total>[0-9]+)(?P<variant>\.\w+|)\.safetensors")
INDEX_NAME = re.compile(r"(?P<stem>.*)\.safetensors\.index(?P<variant>\.\w+|)\.json")


class Index(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: msgspec.Raw = msgspec.Raw(b"{}")
    """No loader depends on what it holds, so nothing in it is a fault."""

    @property
    def total_size(self) -> int | None:
        stated = re.search(rb'"total_size"\s*:\s*([0-9]{1,20})\s*[,}]', bytes(self.metadata))
        return int(stated[1]) if stated else None


class Weights(NamedTuple):
    name: str
    """The file that stands for them all: the index, else the first."""
    paths: Sequence[str]
    """Whether or not they are there."""
    listed: Index = Index({})


def model_weights(listing: Listing, config: Mapping[str, Any]) -> Weights | None:
    """The weights that transformers would load, else the only ones. An adapter's do not count."""
    if chosen := config.get(CHOSEN_BY_CONFIG):
        return _chosen_by_config(listing, chosen)
    stems = {stem: paths for stem, paths in _by_stem(listing).items() if stem not in ADAPTERS}
    if MODEL in stems:
        return _one_set(listing, stems[MODEL])
    like_model = {stem: paths for stem, paths in stems.items() if stem.startswith((MODEL, "pytorch_model"))}
    if not like_model and any(path.startswith("pytorch_model") for path in _pickles(listing)):
        return None
    stems = like_model or stems
    plain = [paths for stem, paths in stems.items() if stem.rpartition(".")[0] not in stems]
    sets = [_one_set(listing, paths) for paths in plain]
    if indexed := [each for each in sets if each.listed.weight_map]:
        return _only(listing, indexed)
    if len(sets) > 1:
        # Such as weights.00 and weights.01. If they are alternatives after all, their headers repeat a name.
        return Weights(sets[0].name, sorted(path for each in sets for path in each.paths))
    return sets[0] if sets else None


def adapter_weights(listing: Listing) -> Weights | None:
    """Those under the names that PEFT and mlx-lm give them."""
    sets = [_one_set(listing, paths) for stem, paths in _by_stem(listing).items() if stem in ADAPTERS]
    return _only(listing, sets) if sets else None


def named_weights(listing: Listing, path: str) -> Weights:
    """An index or a shard stands for its whole set."""
    if path.endswith(kinds.PICKLES):
        raise pickled(listing, [path])
    if INDEX_NAME.fullmatch(path):
        return _indexed(listing, path)
    if not (shard := SHARD_NAME.fullmatch(path)):
        return Weights(path, [path])
    indexes = filter(INDEX_NAME.fullmatch, _by_stem(listing).get(stem_of(path), ()))
    indexed = (_indexed(listing, index) for index in indexes)
    return next((each for each in indexed if path in each.paths), None) or _numbered(listing, shard)


def every_file(listing: Listing) -> Weights:
    """All the safetensors files, or the one that was named, whatever loaders would make of them."""
    paths = [listing.named] if listing.named else [path for path in listing.top if path.endswith(".safetensors")]
    return Weights(min(paths, default=""), paths)


def no_weights(listing: Listing) -> ConvlibError:
    if pickles := _pickles(listing):
        return pickled(listing, pickles)
    holding = [
        listing.address(folder)
        for folder in listing.folders
        if any(path.endswith((".safetensors", ".gguf")) for path in listing.under(folder))
    ]
    such_as = f": {some(holding, 8)}" if holding else ""
    return Incomplete(
        f"{listing.origin.name} holds no .safetensors file. Give the folder that has the weights{such_as}."
    )


def pickled(listing: Listing, paths: Sequence[str]) -> ConvlibError:
    return ConvlibError(
        f"{listing.origin.name} has only pickled weights ({some(paths, 2)}), which can run code and are not read. "
        "Load it in transformers or PEFT, and call save_pretrained to get safetensors."
    )


def stem_of(path: str) -> str:
    """What the files of one checkpoint have in common, such as `model` or `model.fp16`."""
    match = SHARD_NAME.fullmatch(path) or INDEX_NAME.fullmatch(path)
    return match["stem"] + match["variant"] if match else path.removesuffix(".safetensors")


def read_index(file: SourceFile) -> Index:
    text = file.read()
    if text.count(b",") > MAX_TENSORS:
        raise ConvlibError(f"{file.name} lists more than {MAX_TENSORS:,} tensors, which is the limit.")
    try:
        index = msgspec.json.decode(text, type=Index)
    except (ValueError, RecursionError):
        raise ConvlibError(f"{file.name} has no weight_map of tensor names to files. Download it again.") from None
    # A view would keep the whole text in memory.
    index.metadata = index.metadata.copy()
    paths: dict[str, str] = {}
    for name, path in index.weight_map.items():
        if path not in paths:
            if not stays_inside(path):
                raise ConvlibError(
                    f"{file.name} puts {name} in {path!r}, outside the model's folder, which is not read."
                )
            paths[path] = path.removeprefix("./")
        # Equal paths become one string.
        index.weight_map[name] = paths[path]
    return index


def _pickles(listing: Listing) -> list[str]:
    pickles = [path for path in listing.top if path.endswith(kinds.PICKLES)]
    return [path for path in pickles if path.startswith(("pytorch_model", *ADAPTERS)) or not kinds.is_irrelevant(path)]


def _by_stem(listing: Listing) -> dict[str, list[str]]:
    stems: dict[str, list[str]] = {}
    for path in listing.top:
        if (path.endswith(".safetensors") or INDEX_NAME.fullmatch(path)) and not kinds.is_irrelevant(path):
            stems.setdefault(stem_of(path), []).append(path)
    return stems


def _chosen_by_config(listing: Listing, path: Any) -> Weights:
    if not isinstance(path, str) or not stays_inside(path):
        raise ConvlibError(f"{CHOSEN_BY_CONFIG} in config.json must name a file in its folder, not {path!r:.80}.")
    if not listing.find(path := path.removeprefix("./")):
        raise Incomplete(
            f"{listing.origin.name} lacks {path}, which {CHOSEN_BY_CONFIG} in config.json names. "
            "Download it, or take that key out."
        )
    return named_weights(listing, path)


def _one_set(listing: Listing, paths: Sequence[str]) -> Weights:
    """Saving into a folder again leaves the old index, the old shards or the old single file behind."""
    single = next((path for path in paths if path == f"{stem_of(path)}.safetensors"), None)
    singles = [Weights(single, [single])] if single else []
    # The first of each set shows how its numbers are padded.
    shards = {match["total"]: match for match in map(SHARD_NAME.fullmatch, reversed(paths)) if match}
    unindexed = [*singles, *(_numbered(listing, shard) for shard in shards.values())]
    index = next(filter(INDEX_NAME.fullmatch, paths), None)
    if not index:
        return _only(listing, unindexed)
    indexed = _indexed(listing, index)
    # No loader reads the index of a single file, so it may be that of an earlier one.
    if list(indexed.paths) == [single]:
        return singles[0]
    if not any(map(listing.find, indexed.paths)):
        return _only(listing, unindexed or [indexed])
    return indexed if single in indexed.paths else _only(listing, [*singles, indexed])


def _only(listing: Listing, sets: Iterable[Weights]) -> Weights:
    first, *others = sets
    if others:
        names = [listing.address(each.name) for each in (first, *others)]
        raise ConvlibError(
            f"{listing.origin.name} holds {len(names)} sets of weights, and loaders differ on which one they take. "
            f"Remove what is old, or name the one that you mean: {some(names)}."
        )
    return first


def _indexed(listing: Listing, path: str) -> Weights:
    index = read_index(checked(listing, path, kinds.INDEX))
    return Weights(path, sorted(set(index.weight_map.values())), index)


def _numbered(listing: Listing, shard: re.Match[str]) -> Weights:
    """The set that a shard belongs to, going by the numbers in its name."""
    before, after = shard.string[: shard.start("number")], shard.string[shard.end("number") :]
    width = len(shard["number"]) if shard["number"].startswith("0") or shard["total"].startswith("0") else 1
    paths = [f"{before}{number:0{width}d}{after}" for number in range(min(int(shard["total"]), MOST_SHARDS) + 1)]
    # Some sets count from 0, and end at the total or one before it.
    if not listing.find(paths[0]):
        del paths[0]
    elif not listing.find(paths[-1]):
        del paths[-1]
    paths = sorted({*paths, shard.string})
    return Weights(next(filter(listing.find, paths)), paths)
