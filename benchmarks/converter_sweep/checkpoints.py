"""A tiny checkpoint of a transformers class, wide enough for the types whose blocks hold 256 values."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load, save_file
from transformers.initialization import no_init_weights

from benchmarks.converter_sweep.published import as_published
from benchmarks.converter_sweep.tweaks import EDITS, PREPROCESSOR, RELATIVES, TWEAKS
from benchmarks.converter_sweep.vocabularies import save_vocabulary
from benchmarks.sweep import tweaks as mlx_sweep
from benchmarks.sweep.sizes import DEPTHS, LAYERS, SMALL, overlaid, shrunk

MOST_PARAMETERS = 30_000_000
WIDTH = 256
VOCABULARY = 512
HEADS = re.compile(r"(?<!kv_)(?<!value_)heads$|n_head$|linear_num_")
EXPERT_WIDTH = re.compile(r"(moe|expert|shared).*(size|dim)$")


def save_checkpoint(case: str, folder: Path) -> None:
    """`case` is the name of a model class."""
    own_type, built_as = RELATIVES.get(case, (None, case))
    _random_model(getattr(transformers, built_as)).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)

    config = json.loads((folder / "config.json").read_text())
    model_type = own_type or config["model_type"]
    config = overlaid(config, {"architectures": [case], "model_type": model_type, **EDITS.get(model_type, {})})
    weights = as_published(config, load((folder / "model.safetensors").read_bytes()))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    end = save_vocabulary(folder, model_type)
    for level in (config, config.get("text_config", {})):
        if "eos_token_id" in level:
            level["eos_token_id"] = end
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if any(config.get(tower) for tower in ("vision_config", "audio_config", "encoder_config")):
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))


def _random_model(model_class: Any) -> Any:
    model_type = model_class.config_class.model_type
    settings = overlaid(shrunk(model_class.config_class().to_dict()), mlx_sweep.TWEAKS.get(model_type, {}))
    config = model_class.config_class.from_dict(overlaid(widened(settings), TWEAKS.get(model_type, {})))
    with torch.device("meta"):
        count = model_class._from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"the smallest config found has {count:,} parameters")
    # Not from the model without storage: tables of integers are computed as it is built.
    with no_init_weights():
        model = model_class._from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 2)
        elif name.endswith("tid2eid"):
            tensor.random_(SMALL["n_routed_experts"])
        elif tensor.is_floating_point():
            tensor.normal_(std=0.05)
    model.can_generate = lambda: False
    return model


def widened(config: dict[str, Any], is_tower: bool = False) -> dict[str, Any]:
    """From the sizes of the MLX sweep: twice the width and heads, and two layers where all layers are alike.

    Towers keep four, since the converter numbers the layers of a projector only as far as those of its tower.
    """
    has_kinds = any(isinstance(value, list | tuple) and len(value) == LAYERS for value in config.values())
    result: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = widened(value, is_tower=key != "text_config")
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
            value = 2
        elif key == "unpadded_vocab_size":
            value = VOCABULARY
        elif key not in SMALL or value != SMALL[key]:
            pass
        elif key.startswith("vocab_size"):
            value = VOCABULARY
        elif value in (128, 192) or (value == 64 and EXPERT_WIDTH.search(key)):
            value = WIDTH
        elif HEADS.search(key) or key == "mamba_d_ssm":
            value *= 2
        elif key in DEPTHS and not (has_kinds or is_tower):
            value = 2
        result[key] = value
    if "kv_lora_rank" in result:
        result["num_key_value_heads"] = result["num_attention_heads"]
    return result
