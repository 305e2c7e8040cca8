"""The `dflash` target: a z-lab DFlash drafter, as mlx-vlm loads it.

MLX's matrices are [out, in] as PyTorch's are, so nothing is transposed. mlx-vlm fills a missing setting from another
drafter's without a word, so each one must be in the source's config.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from convlib.artifact import Artifact, Plan, Slot, json_artifact
from convlib.errors import ConvlibError, some
from convlib.formats.safetensors import file_parts
from convlib.formats.shards import INDEX, layer_order, sharded
from convlib.model import Model
from convlib.model.config import setting, with_classic_rope, with_dtype
from convlib.model.layout import Widths, layer_shapes
from convlib.model.names import in_layer
from convlib.passes.quantize.mlx import QuantizingOptions, quantize, variants_by_bits
from convlib.tasks.side_files import side_files
from convlib.tasks.target import Target
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.cast import cast_floats
from convlib.tensor.dtypes import SHORT_NAMES

INFO = "model_info.json"
UNKNOWN = "unknown"
METADATA = {"format": "mlx"}
# z-lab names a drafter after its target, without the owner.
KNOWN_TARGETS = {
    **{
        f"Qwen{name}": f"Qwen/Qwen{name}"
        for name in ("3-4B", "3-8B", "3.5-9B", "3.5-27B", "3.5-122B-A10B", "3.6-27B", "3.6-35B-A3B")
    },
    "Qwen3-Coder-30B-A3B": "Qwen/Qwen3-Coder-30B-A3B-Instruct",
    "LLaMA3.1-8B-Instruct": "meta-llama/Llama-3.1-8B-Instruct",
    "gemma-4-31B-it": "google/gemma-4-31B-it",
    "gpt-oss-20b": "openai/gpt-oss-20b",
    "Kimi-K2.5": "moonshotai/Kimi-K2.5",
    "MiniMax-M2.5": "MiniMaxAI/MiniMax-M2.5",
}
HUB_ID = r"(\w[\w.-]*/[\w.-]*\w)"
# The card's `base_model`, as text or a list, and then its prose: "... with the target model `Qwen/Qwen3-4B`".
CARD_PATTERNS = (rf"^base_model:[\s\"'\[-]+{HUB_ID}", rf"(?i)target model[\s:*\[]+`{HUB_ID}`")


class DFlashOptions(QuantizingOptions, frozen=True, kw_only=True):
    target_model: Annotated[str | None, Meta(description="the model that the drafter drafts for")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.imatrix:
            raise ConvlibError("An imatrix describes the target model, not its drafter. Use fit = search.")


class DFlash(Target):
    options = DFlashOptions

    def variants(self, options: DFlashOptions) -> Mapping[str, DFlashOptions]:
        return variants_by_bits(options)

    def plan(self, model: Model, options: DFlashOptions) -> Plan:
        tensors = {name.removeprefix("model."): model.tensors[name] for name in sorted(model.tensors, key=layer_order)}
        if len(tensors) < len(model.tensors):
            raise ConvlibError(f"{model.origin.name} holds tensors both with and without `model.`. Keep one set.")
        config = _config(model, tensors)
        shapes = _checked_shapes(config, tensors)
        if options.dtype:
            dtype = SHORT_NAMES[options.dtype]
            tensors = cast_floats(tensors, dtype)
            config = with_dtype(config, dtype)
        linears = {name.removesuffix(".weight"): True for name, shape in shapes.items() if len(shape) == 2}
        result = quantize(model, tensors, linears, options)
        info = {"source_model": model.origin.name, "target_model": options.target_model or _target_model(model)}

        notes = list(result.notes)
        if others := [name for name in tensors if name not in shapes]:
            notes.append(f"Not part of a plain drafter, so passed on unquantized: {some(others)}.")
        if info["target_model"] == UNKNOWN:
            notes.append("The drafter's target model is unknown. Set target_model to record it.")
        if result.encodings:
            notes.append("mlx-vlm loads quantized drafters. z-lab's own MLX code does not.")
        # The name comes from a file, and goes into a command.
        target = info["target_model"] if re.fullmatch(HUB_ID, info["target_model"], re.ASCII) else "TARGET_MODEL"
        return Plan(
            [
                *_weight_files(result.tensors, options.shard_size),
                *side_files(model, INFO),
                json_artifact(INFO, info),
                json_artifact("config.json", config | result.config, last=True),
            ],
            provenance={**info, "quantization": result.config.get("quantization")},
            notes=notes,
            usage=f"mlx_vlm.generate --model {target} --draft-model {{output}} --prompt Hello",
            claims=("*.safetensors", INDEX),
        )


def _config(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The source's config, with what the loaders look for at the top level repeated there."""
    if "dflash_config" not in model.config:
        raise ConvlibError(f"{model.origin.name} is not a DFlash drafter: it has no config.json with a dflash_config.")
    config = with_classic_rope(model.config)
    own = setting(config, "dflash_config", dict)
    config |= {key: own[key] for key in ("block_size", "num_target_layers") if own.get(key) is not None}
    if config.get("head_dim") is None and (norm := tensors.get("layers.0.self_attn.q_norm.weight")):
        config["head_dim"] = norm.size
    setting(config, "model_type", str)
    setting(own, "mask_token_id", int, file="config.json's dflash_config")
    for key in ("block_size", "vocab_size", "max_position_embeddings"):
        setting(config, key, int)
    for key in ("rope_theta", "rms_norm_eps"):
        setting(config, key, float)
    return config


def _checked_shapes(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
    """The tensors that every drafter has. The source must hold each, in the shape that its config gives."""
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    widths = Widths(*(setting(config, key, int) for key in sizes))
    hidden, layer = widths.hidden, layer_shapes(widths)
    taps = len(setting(config["dflash_config"], "target_layer_ids", list, file="config.json's dflash_config"))
    layers = setting(config, "num_hidden_layers", int)
    if layers != (stored := len(set(map(_piece, tensors)) - {""})):
        raise ConvlibError(f"config.json gives {layers} layers, but the weights hold {stored}. Download both again.")
    shapes = {"fc.weight": (hidden, taps * hidden), "hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    shapes |= {f"layers.{number}.{name}.weight": shape for number in range(layers) for name, shape in layer.items()}
    if missing := [name for name in shapes if name not in tensors]:
        raise ConvlibError(f"The drafter lacks {some(missing)}. Download it again.")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            found = f"{name} has the shape {list(tensors[name].shape)}, but config.json gives {list(shape)}"
            raise ConvlibError(f"{found}. Convert the drafter as it was published.")
    return shapes


def _weight_files(tensors: Mapping[str, Tensor], shard_size: int | None) -> list[Artifact]:
    parts = file_parts(tensors, METADATA)
    # A piece for each layer, so that a stopped build resumes within the one file.
    parts = [replace(part, piece=_piece(part.name)) if isinstance(part, Slot) else part for part in parts]
    whole = Artifact("weights.safetensors", parts)
    return sharded(tensors, shard_size, METADATA) if shard_size and whole.size > shard_size else [whole]


def _piece(name: str) -> str:
    place = in_layer(name)
    return f"layer-{place.number}" if place and name.startswith("layers.") else ""


def _target_model(model: Model) -> str:
    """From an earlier conversion, the model card or the name. A likeness is not enough: a wrong target is worse."""
    candidates = [model.files[INFO].read_json().get("target_model")] if INFO in model.files else []
    if "README.md" in model.files:
        card = model.files["README.md"].read().decode("utf-8-sig", "replace")
        candidates += [name for pattern in CARD_PATTERNS for name in re.findall(pattern, card, re.MULTILINE)]
    stem, found, _ = model.origin.name.rpartition("/")[2].lower().partition("-dflash")
    candidates += [target for name, target in KNOWN_TARGETS.items() if found and name.lower() == stem]
    # The base of a fine-tuned or quantized drafter is another drafter.
    named = (name for name in candidates if isinstance(name, str) and name != UNKNOWN and "dflash" not in name.lower())
    return next(named, UNKNOWN)
