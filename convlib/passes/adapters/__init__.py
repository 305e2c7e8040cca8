"""Merging LoRA adapters into a Model, lazily. Every tensor of an adapter is used, or the adapter is refused."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from convlib.errors import ConvlibError
from convlib.model import Model
from convlib.model.config import TIED, Config, with_text_setting
from convlib.passes.adapters.changes import Change, NewRows, Replacement
from convlib.passes.adapters.mlx_lm import mlx_lm_changes
from convlib.passes.adapters.names import Names
from convlib.passes.adapters.peft import peft_changes
from convlib.passes.adapters.peft_config import FILE
from convlib.passes.adapters.settings import with_adapters_settings
from convlib.passes.adapters.tokenizer import check_tokens_have_rows, with_adapters_tokenizer
from convlib.sources.location import HUB_ID
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS

# mlx-lm rescales these models' matrices on loading, so an adapter fits only the layout it was trained on.
RESCALED_BY_MLX = ("falcon_h1",)
COPY_WORD = re.compile(r"meta|hf|unsloth|bnb|mlx|gguf|awq|gptq|dwq|dynamic|\d+bits?|(mx|nv)?(b?fp?|int|q)\d+|w\d+a\d+")


def merge_adapters(model: Model, adapters: Sequence[Model]) -> Model:
    """Each adapter comes from `open_model`, and is merged into the result of those before it."""
    base = model
    for adapter in adapters:
        with blamed_on(adapter):
            names = Names(with_adapters_settings(model, adapter))
            model = with_adapters_tokenizer(_changed(names, read_changes(names, adapter)), adapter)
        notes = (*model.notes, *adapter.notes, *other_base_notes(model, adapter))
        model = replace(model, packed=None, adapters=(*model.adapters, adapter), notes=notes)
    check_tokens_have_rows(base, model)
    return model


def other_base_notes(model: Model, adapter: Model) -> list[str]:
    """PEFT merges into a sibling too, and people mean to. But shapes cannot tell when they did not, and Hub ids can."""
    config = adapter.files[FILE].read_json()
    base = str(config.get("base_model_name_or_path") or config.get("model"))
    if not model.origin.on_hub or not HUB_ID.fullmatch(base) or _plain_name(base) == _plain_name(model.origin.name):
        return []
    return [f"The adapter {adapter.origin.name} was trained on {base}, not on {model.origin.name}."]


def _plain_name(hub_id: str) -> list[str]:
    """The words that a model's mirrors and quantized copies have in common with it."""
    name = re.split("[@:]", hub_id.lower())[0].partition("/")[2]
    return [word for word in re.split("[-_]", name) if not COPY_WORD.fullmatch(word)]


@contextmanager
def blamed_on(adapter: Model) -> Iterator[None]:
    """Put the adapter's name in front of an error."""
    try:
        yield
    except ConvlibError as error:
        raise ConvlibError(f"Adapter {adapter.origin.name}: {error}") from None


def read_changes(names: Names, adapter: Model) -> list[Change]:
    """What the adapter does to the model, in order."""
    if FILE not in adapter.files:
        raise ConvlibError(f"It has no {FILE}, which gives its scale. Put that file beside its weights.")
    for key, tensor in adapter.tensors.items():
        if tensor.dtype not in FLOATS:
            raise ConvlibError(f"{key} is {tensor.dtype}. Save the adapter in float32, float16 or bfloat16.")
    config = adapter.files[FILE].read_json()
    from_peft = "peft_type" in config
    if from_peft:
        changes = peft_changes(names, config, adapter.tensors)
    elif config.keys() & {"lora_parameters", "fine_tune_type"}:
        changes = list(mlx_lm_changes(names, config, adapter.tensors))
    else:
        raise ConvlibError(f"{FILE} has neither PEFT's peft_type nor mlx-lm's lora_parameters.")
    if from_peft == (names.model.metadata.get("format") == "mlx"):
        _check_other_layout(names.model, changes)
    uses = Counter((change.name, type(change)) for change in changes if not isinstance(change, Replacement))
    if repeated := [name for (name, _), count in uses.items() if count > 1]:
        raise ConvlibError(f"It changes {repeated[0]} under two names. Save it again.")
    return changes


def _check_other_layout(model: Model, changes: list[Change]) -> None:
    # Converting to MLX adds 1 to the norms of some models.
    norms = any(isinstance(change, Replacement) and change.name.endswith("norm.weight") for change in changes)
    if norms or model.config.get("model_type") in RESCALED_BY_MLX:
        raise ConvlibError(
            "Conversion to MLX may rescale the weights that it changes. "
            "Use a source in MLX's layout for an adapter from mlx-lm, and the original for one from PEFT."
        )


def _changed(names: Names, changes: list[Change]) -> Model:
    model, tensors = names.model, dict(names.model.tensors)
    embedding, head = str(names.embedding), str(names.head)
    twins = {embedding: head, head: embedding} if names.tied else {}
    if names.tied:
        tensors.setdefault(head, tensors[embedding])
    parted = False
    for change in changes:
        weight = tensors[change.name]
        if weight.dtype not in FLOATS:
            raise ConvlibError(f"{change.name} is {weight.dtype}, which it cannot change. Use unquantized weights.")
        tensors[change.name] = change.apply(weight)
        if change.name in twins and not change.shared:
            parted = True
        elif change.name in twins:
            twin = twins[change.name]
            tensors[twin] = change.apply(tensors[twin]) if parted else tensors[change.name]
        elif model.tied_in_config_alone and isinstance(change, NewRows) and change.name == embedding:
            # PEFT goes by the config, and gives the head the trained rows too.
            tensors[head] = change.apply(tensors[head])
    config = _with_vocabulary(names, tensors)
    if parted and config.get("is_encoder_decoder"):
        raise ConvlibError("It parts the tied embeddings of an encoder-decoder. Merge it with PEFT.")
    if parted:
        config = with_text_setting(config, TIED, False)
    elif names.tied and head not in model.tensors:
        del tensors[head]
    return replace(model, config=config, tensors=tensors)


def _with_vocabulary(names: Names, tensors: Mapping[str, Tensor]) -> Config:
    rows = {name: tensors[name].shape[:1] for name in (names.embedding, names.head) if name}
    if all(names.shape(name)[:1] == length for name, length in rows.items()):
        return names.model.config
    (size,), *others = set(rows.values())
    if others:
        raise ConvlibError(
            f"It leaves {names.embedding} and {names.head} with different vocabularies. "
            "Save it with both in modules_to_save, or with save_embedding_layers=True."
        )
    return with_text_setting(names.model.config, "vocab_size", size)
