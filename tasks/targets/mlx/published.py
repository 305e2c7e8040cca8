"""Tensors as the published checkpoints hold them, for the loaders that do not know how transformers 5 saves them."""

from convlib.model import Model
from convlib.model.config import setting, text_config
from convlib.sources.layouts import mlx_layout
from convlib.tensor.base import Tensor
from convlib.tensor.layout import transpose

TOWER, INNER_TOWER = "vision_tower.", "vision_tower.vision_model."
HAVE_INNER_TOWER = ("aya_vision", "gemma3", "llava", "llava_next", "paligemma")
FUSED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")


def as_published(model: Model, loader: str) -> dict[str, Tensor]:
    tensors = dict(mlx_layout(model).tensors)
    architecture = model.config.get("model_type")
    if loader == "mlx-vlm" and architecture in HAVE_INNER_TOWER and f"{TOWER}post_layernorm.weight" in tensors:
        return {_in_inner_tower(name): tensor for name, tensor in tensors.items()}
    if architecture == "gpt2":
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if architecture == "qwen3_vl_moe" and _experts_are_out_by_in(model):
        tensors |= {name: transpose(each, (0, 2, 1)) for name, each in tensors.items() if name.endswith(FUSED_EXPERTS)}
    return tensors


def _in_inner_tower(name: str) -> str:
    return INNER_TOWER + name.removeprefix(TOWER) if name.startswith(TOWER) else name


def _experts_are_out_by_in(model: Model) -> bool:
    """Either stack may be square, but not both."""
    text = text_config(model.config)
    hidden, inner = (setting(text, key, int, 0) for key in ("hidden_size", "moe_intermediate_size"))
    found = {tensor.shape[1:] for name, tensor in model.tensors.items() if name.endswith(FUSED_EXPERTS)}
    return found == {(2 * inner, hidden), (hidden, inner)}
