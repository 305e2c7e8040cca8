"""What published checkpoints hold and transformers does not save, such as layers for multi-token prediction."""

import re
from typing import Any

import torch

from benchmarks.converter_sweep.tweaks import RENAMINGS

Config = dict[str, Any]
Weights = dict[str, torch.Tensor]

QWEN_MTP = re.compile(r"qwen3_next|qwen3_5.*|qwen4_exp.*|minicpmv4_.")
APPENDED_MTP = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm_ocr", "glm5_next")


def as_published(config: Config, weights: Weights) -> Weights:
    """It edits the config too."""
    model_type, text = config["model_type"], config.get("text_config", config)
    for saved, published in RENAMINGS.get(model_type, {}).items():
        weights = {name.replace(saved, published): weight for name, weight in weights.items()}
    for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers"):
        if key in text:
            text[key] = 0
    if QWEN_MTP.fullmatch(model_type):
        text["mtp_num_hidden_layers"] = 1
        return weights | _qwen_mtp(text, weights)
    if model_type in APPENDED_MTP:
        text["num_nextn_predict_layers"] = 1
        return weights | _appended_mtp(text, weights)
    if model_type == "deepseek_v4":
        return _deepseek_v4(weights)
    return weights


def _random(*shape: int) -> torch.Tensor:
    return (torch.randn(shape) / 20).bfloat16()


def _last_layer(text: Config, weights: Weights) -> tuple[str, Weights]:
    """The prefix of the layers, and new values for the weights of the last one."""
    pattern = re.compile(rf"((?:model\.|language_model\.)*layers)\.{text['num_hidden_layers'] - 1}\.(.*)")
    matches = [match for name in weights if (match := pattern.fullmatch(name))]
    return matches[0][1], {match[2]: _random(*weights[match[0]].shape) for match in matches}


def _qwen_mtp(text: Config, weights: Weights) -> Weights:
    width = text["hidden_size"]
    added = {f"mtp.layers.0.{name}": weight for name, weight in _last_layer(text, weights)[1].items()}
    added |= {f"mtp.pre_fc_norm_{part}.weight": _random(width) for part in ("embedding", "hidden")}
    if text["model_type"].startswith("qwen4"):
        return added | {f"mtp.fc_{part}.weight": _random(width, width) for part in ("embedding", "hidden")}
    return added | {"mtp.norm.weight": _random(width), "mtp.fc.weight": _random(width, 2 * width)}


def _appended_mtp(text: Config, weights: Weights) -> Weights:
    width = text["hidden_size"]
    prefix, layer = _last_layer(text, weights)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        layer[f"{norm}.weight"] = _random(width)
    layer["eh_proj.weight"] = _random(width, 2 * width)
    return {f"{prefix}.{text['num_hidden_layers']}.{name}": weight for name, weight in layer.items()}


def _deepseek_v4(weights: Weights) -> Weights:
    """Its experts are MXFP4."""
    result = {}
    for name, weight in weights.items():
        if ".experts." in name:
            rows, columns = weight.shape
            weight = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            exponents = torch.randint(120, 123, (rows, columns // 32), dtype=torch.uint8)
            result[name.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
        result[name] = weight
    return result
