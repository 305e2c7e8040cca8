"""A config.json beside an adapter, which tells what the model was trained as. Its settings win over the model's.

transformers saves every default, in its own spelling, so most of what such a file differs in changes nothing.
"""

import re
from dataclasses import replace
from typing import Any

from convlib.errors import ConvlibError
from convlib.model import Model
from convlib.model.config import TEXT_CONFIGS, Config, text_config, with_classic_rope

# These record how the model was loaded and trained, or follow from the adapter's tensors and tokenizer.
NOT_SETTINGS = re.compile(
    r"_.*|unsloth.*|.*_version|model_name|model_type|architectures|auto_map|(torch_)?dtype|quantization(_config)?"
    r"|use_cache|cache_implementation|attn_implementation|gradient_checkpointing|pretraining_tp|initializer_range"
    r"|.*dropout.*|.*pdrop|output_.*|return_dict|.*loss_coef|vocab_size|tie_word_embeddings|(bos|eos|pad)_token_id"
)
SIZES = re.compile(
    r"(hidden|.*intermediate)_size|head_dim|num_(hidden_layers|attention_heads|key_value_heads|(local_)?experts)"
    r"|n_(embd|layer|head|routed_experts)"
)
# Any other key that the model's config lacks is taken for a default.
ADDED_FOR_TRAINING = re.compile(r"(original_)?max_position_embeddings|(use_)?sliding_window|.*softcapping")
ROPE = {"rope_theta": None, "rope_scaling": None, "partial_rotary_factor": 1, "rope_local_base_freq": None}
"""What each key's absence means."""


def with_adapters_settings(model: Model, adapter: Model) -> Model:
    if not adapter.config or not model.config:
        return model
    base, trained = text_config(model.config), text_config(adapter.config)
    kinds = {config.get("model_type") for config in (model.config, base)}
    if model.gguf and "llama" in kinds:
        # A GGUF file does not tell the two apart.
        kinds.add("mistral")
    if "model_type" in trained and not kinds & {adapter.config.get("model_type"), trained["model_type"]}:
        raise _another_model("model_type", trained["model_type"], base.get("model_type"))
    changes = _differences(base, trained)
    for key, value in changes.items():
        # A GGUF may have Gemma's scale folded into its weights, and does not say so.
        if SIZES.fullmatch(key) or (model.gguf and key == "query_pre_attn_scalar"):
            raise _another_model(key, value, base[key])
    _check_other_towers(model.config, adapter.config)
    changed = list(changes)
    if rope := _other_rope(base, trained):
        changes |= rope
        changed.append("the rope settings")
    if not changes:
        return model
    note = f"Taken from config.json of the adapter {adapter.origin.name}: {', '.join(changed)}."
    return replace(model, config=_updated(model.config, changes), notes=(*model.notes, note))


def _differences(base: Config, trained: Config) -> dict[str, Any]:
    found = {}
    for key, value in trained.items():
        if NOT_SETTINGS.fullmatch(key) or key in (*ROPE, "rope_parameters") or key.endswith("_config"):
            continue
        stated = base.get(key) is not None or ADDED_FOR_TRAINING.fullmatch(key)
        # transformers saves a window that is switched off as null.
        idle = key == "sliding_window" and trained.get("use_sliding_window") is False
        left_to_default = value is None and SIZES.fullmatch(key)
        if stated and not idle and not left_to_default and value != base.get(key):
            found[key] = value
    return found


def _check_other_towers(base: Config, trained: Config) -> None:
    for name, tower in trained.items():
        if not name.endswith("_config") or name in TEXT_CONFIGS or NOT_SETTINGS.fullmatch(name):
            continue
        if isinstance(tower, dict) and isinstance(base.get(name), dict):
            for key, value in _differences(base[name], tower).items():
                if key in base[name]:
                    raise _another_model(f"{name}.{key}", value, base[name][key])


def _other_rope(base: Config, trained: Config) -> dict[str, Any]:
    """Every rope key of the trained model, with None for those to drop, if they mean something else than the base's."""
    old, new = with_classic_rope(base), with_classic_rope(trained)
    parameters = trained.get("rope_parameters")
    if parameters:
        new.setdefault("rope_scaling", None)
    rope = {key: new.get(key, old.get(key)) for key in ROPE}
    differs = any(_meaning(key, rope[key]) != _meaning(key, old.get(key)) for key in ROPE)
    if parameters and base.get("rope_parameters"):
        # Rope that differs by kind of layer may have no classic spelling.
        by_layer = {kind: value for kind, value in parameters.items() if isinstance(value, dict)}
        differs |= any(base["rope_parameters"].get(kind) != value for kind, value in by_layer.items())
    return rope | {"rope_parameters": parameters} if differs else {}


def _meaning(key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return ROPE[key] if value is None else value
    kind = value.get("rope_type", value.get("type", "default"))
    rest = {name: setting for name, setting in value.items() if name not in ("rope_type", "type", *ROPE)}
    return None if kind == "default" and not rest else (kind, rest)


def _updated(config: Config, changes: Config) -> dict[str, Any]:
    """A multimodal config takes them in its text config, and at the top level only where that has them too."""
    nested = [name for name in TEXT_CONFIGS if isinstance(config.get(name), dict)]
    own = {key: value for key, value in changes.items() if key in config or not nested}
    result = {**config, **own, **{name: _updated(config[name], changes) for name in nested}}
    dropped = [key for key in (*ROPE, "rope_parameters") if key in own and own[key] is None]
    return {key: value for key, value in result.items() if key not in dropped}


def _another_model(key: str, trained: Any, base: Any) -> ConvlibError:
    return ConvlibError(
        f"Its config.json has {key} = {trained!r:.40}, but the model's has {base!r:.40}. "
        "Use the model that the adapter was trained on, or take config.json out of the adapter's folder."
    )
