"""Telling a model, an adapter and a GGUF file apart, so that none is taken for another and no part of one is lost."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from convlib.errors import ConvlibError, some
from convlib.model import Model, Origin
from convlib.sources import kinds
from convlib.sources.listing import Listing
from convlib.sources.weights import (
    ADAPTERS,
    MODEL,
    SHARD_NAME,
    Weights,
    adapter_weights,
    every_file,
    model_weights,
    named_weights,
    stem_of,
)

# The names of PEFT, of mlx-lm and of kohya's scripts.
LORA_MATRIX = r"\.lora_(embedding_)?([ABab]|down|up)(\.|$)"
# What LLaVA, Qwen-VL's trainers and LongLoRA train beside the LoRA: projectors, embeddings and norms.
PARTS_OF_THE_MODEL = ("non_lora_", "mm_projector.", "trainable_params.")
WEIGHT_FORMATS = (".safetensors", ".npz", *kinds.PICKLES)


def choose_weights(listing: Listing, config: Mapping[str, Any], is_adapter: bool) -> Weights | None:
    if listing.named:
        if not is_adapter and stem_of(listing.named) in ADAPTERS:
            raise _not_a_model(listing.origin)
        # transformers fills in what a lone shard lacks with random values. H3 is converted in parts.
        is_part = SHARD_NAME.fullmatch(listing.named) and not is_adapter and "model_type" not in config
        return every_file(listing) if is_part else named_weights(listing, listing.named)
    if is_adapter:
        has_pickled_one = any(path.startswith(ADAPTERS) and path.endswith(kinds.PICKLES) for path in listing.top)
        return adapter_weights(listing) or (None if has_pickled_one else model_weights(listing, {}))
    if holds_only_an_adapter(listing):
        raise _not_a_model(listing.origin)
    base, adapter = model_weights(listing, config), _adapter_file(listing)
    # transformers would apply the adapter, though torchtune saves it beside weights that it is already merged into.
    if base and adapter and listing.find(kinds.ADAPTER_CONFIG):
        raise ConvlibError(
            f"{listing.origin.name} holds both a model's weights and an adapter, which may be merged into them "
            f"already. For the weights as they are, give {listing.address(base.name)} as the source. "
            f"To merge the adapter into them, also give {listing.address(adapter)} as `adapters` (--adapter)."
        )
    return base


def holds_only_an_adapter(listing: Listing) -> bool:
    if listing.named:
        unusual_name = not _is_whole_model(listing, listing.named)
        return stem_of(listing.named) in ADAPTERS or (unusual_name and _has_only_adapter_config(listing))
    if any(_is_whole_model(listing, path) for path in listing.top):
        return False
    return _adapter_file(listing) is not None or _has_only_adapter_config(listing)


def check_is_no_adapter(model: Model) -> None:
    """For one under another name. A few models, such as Phi-4-multimodal, have LoRA matrices of their own."""
    matrices = [name for name in model.tensors if ".lora_" in name and re.search(LORA_MATRIX, name)]
    mostly_lora = 2 * len(matrices) > len(model.tensors)
    if mostly_lora and not any(".base_layer." in name for name in model.tensors):
        raise _not_a_model(model.origin)
    if matrices and matrices[0].startswith("base_model.model."):
        raise ConvlibError(
            f"{model.origin.name} is a PEFT model whose LoRA is not merged, as {matrices[0]} shows. "
            "Save it after merge_and_unload(), or save the adapter alone and give it as `adapters`."
        )


def other_trained_state(listing: Listing, unclaimed: Iterable[str]) -> dict[str, ConvlibError]:
    """The weights in an adapter's folder that a merge would lose, each with its refusal."""
    found = {}
    for path in unclaimed:
        # TRL saves a value head under the name of a whole model.
        irrelevant = kinds.is_irrelevant(path) and path != "pytorch_model.bin"
        if "/" in path or not path.endswith(WEIGHT_FORMATS) or irrelevant or _is_whole_model(listing, path):
            continue
        cause = f"The adapter {listing.origin.name} has more trained weights in {path}, which convlib cannot apply."
        remedy = "Merge it with the program that trained it, and convert the result."
        if path.startswith(PARTS_OF_THE_MODEL):
            found[path] = ConvlibError(f"{cause} {remedy}")
        elif not listing.named:
            alone = listing.address(_adapter_file(listing) or "FILE")
            found[path] = ConvlibError(
                f"{cause} {remedy} If the model does not need them, give {alone} as the adapter."
            )
    return found


def check_one_config(listing: Listing, config: Mapping[str, Any]) -> None:
    if others := config.get("configuration_files"):
        raise ConvlibError(
            f"config.json of {listing.origin.name} sends transformers on to {others!r:.80}, by its version. "
            "Load the model in transformers, and convert what save_pretrained writes."
        )


def check_nothing_above(listing: Listing, folder: str) -> None:
    if above := model_weights(listing, {}):
        raise ConvlibError(
            f"{listing.origin.name} holds one model for transformers, and another in {folder} for "
            f"sentence-transformers. Remove the old one, or name one: {listing.address(above.name)}, "
            f"{listing.address(folder)}."
        )


def gguf_source(listing: Listing) -> Weights | None:
    """The GGUF model that was named, or that of a folder with no other weights."""
    if listing.named:
        found = listing.named.lower().endswith(".gguf") or _starts_as_gguf(listing, listing.named)
    else:
        has_others = any(".safetensors" in path or path.startswith("pytorch_model") for path in listing.top)
        found = not has_others and any(path.lower().endswith(".gguf") for path in listing.top)
    if not found:
        return None
    from convlib.formats.gguf.names import SPLIT, split_name
    from convlib.sources.gguf import gguf_models

    first, *others = [listing.named] if listing.named else gguf_models(listing.top)
    if others:
        raise ConvlibError(
            f"{listing.origin.name} holds several GGUF models: {some([first, *others], 24)}. "
            f"Name one file, such as {listing.address(first)}."
        )
    paths = {first}
    if split := SPLIT.fullmatch(first):
        count = int(split["count"])
        paths |= {split_name(split["stem"], number, count, split["suffix"]) for number in range(1, count + 1)}
    return Weights(first, sorted(paths))


def _not_a_model(origin: Origin) -> ConvlibError:
    return ConvlibError(
        f"{origin.name} is an adapter, not a model. "
        "Give its base model as the source, and this as `adapters` (--adapter)."
    )


def _starts_as_gguf(listing: Listing, path: str) -> bool:
    """Ollama's blobs and importance matrices are GGUF under other names."""
    file = listing.find(path)
    return bool(file and ".safetensors" not in path and file.size >= 4 and file.read(0, 4) == b"GGUF")


def _adapter_file(listing: Listing) -> str | None:
    """A pickled one counts too, since PEFT would load it."""
    paths = [path for path in listing.top if stem_of(path) in ADAPTERS or path == "adapter_model.bin"]
    return min(paths, key=lambda path: path.endswith(".bin"), default=None)


def _has_only_adapter_config(listing: Listing) -> bool:
    return listing.find(kinds.ADAPTER_CONFIG) is not None and listing.find(kinds.CONFIG) is None


def _is_whole_model(listing: Listing, path: str) -> bool:
    """Whether the file is one of a model that loads without any adapter."""
    if ".safetensors" not in path or listing.find(kinds.CONFIG) is None:
        return False
    # torchtune used to call its shards ft-model.
    return stem_of(path).partition(".")[0] in (MODEL, "ft-model", "consolidated")
