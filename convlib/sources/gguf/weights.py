"""A GGUF's tensors under transformers' names and in its layout. Each is given a type that holds it exactly."""

import numpy as np

from convlib.formats.gguf import TYPES, GgufTensor
from convlib.model.config import TIED, Config
from convlib.model.layout import ATTENTION, HEAD_NORMS, MLP, NORMS, ROTATED, Widths, layer_shapes, pair_halves
from convlib.model.llama_cpp import tensor_names
from convlib.model.names import EXPERT_PROJECTIONS, MIXTRAL_NAMES
from convlib.sources.gguf.unread import Unread
from convlib.sources.layouts import interleaved_experts, unstacked_experts
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.cast import cast, nominal
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.elementwise import add
from convlib.tensor.encoding import decode
from convlib.tensor.ggml_decoding import mxfp4_values
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.stored import constant

Shapes = dict[str, Shape]
Weights = dict[str, Tensor]

FIRST_LAYER = "model.layers.0."
GEMMA_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")
ROUTERS = {"mixtral": "block_sparse_moe.gate", "qwen3_moe": "mlp.gate", "gpt_oss": "mlp.router"}


def restored_weights(source: Unread, config: Config, widths: Widths) -> Weights:
    table = (config["vocab_size"], widths.hidden)
    first = {"model.embed_tokens.weight": table}
    last: Shapes = {"model.norm.weight": (widths.hidden,)}
    if not config[TIED]:
        last["lm_head.weight"] = table
    layer = {FIRST_LAYER + name: shape for name, shape in _layer_shapes(config, widths).items()}
    names = tensor_names(source.architecture, [*first, *layer, *last])

    weights = {name: _take(source, names[name], shape) for name, shape in first.items()}
    for number in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            stored_name = names[name].replace("blk.0.", f"blk.{number}.")
            weights[name.replace(FIRST_LAYER, f"model.layers.{number}.")] = _take(source, stored_name, shape)
    weights |= {name: _take(source, names[name], shape) for name, shape in last.items()}
    return _rearranged(weights, config["model_type"], widths)


def _take(source: Unread, name: str, shape: Shape) -> Tensor:
    # llama.cpp lets some of a layer's projections have a bias, where transformers wants all or none.
    if name.endswith(".bias") and name not in source.tensors and source.architecture in ("llama", "qwen2"):
        return constant(np.zeros(shape, np.float32))
    values = _values(source.tensor(name, shape))
    if values.dtype not in FLOATS:
        raise source.refusal(f"has {name} in {values.dtype}")
    return values


def _values(tensor: GgufTensor) -> Tensor:
    if TYPES[tensor.type].block_size == 1:
        return tensor.data
    if tensor.type == "MXFP4":
        return mxfp4_values(tensor.data)
    # A target that casts to 16 bits and then quantizes still starts from these values.
    return nominal(decode([tensor.data], GgmlEncoding(tensor.type), tensor.shape[-1], "F32"), "F32")


def _layer_shapes(config: Config, widths: Widths) -> Shapes:
    """What llama.cpp holds for a layer, under the names that gguf-py translates."""
    kind, usual = config["model_type"], layer_shapes(widths)
    modules = {module: usual[module] for module in (*NORMS, *ATTENTION)}
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        modules |= {module: usual[module] for module in HEAD_NORMS}
    if kind == "gemma3_text":
        modules |= dict.fromkeys(GEMMA_NORMS, (widths.hidden,))
    if kind == "gpt_oss":
        modules["self_attn.sinks"] = (widths.heads,)
    modules |= _expert_shapes(config) if kind in ROUTERS else {module: usual[module] for module in MLP}
    if kind == "phi3":
        _fuse(modules, ATTENTION[:3], "self_attn.qkv_proj")
        _fuse(modules, MLP[:2], "mlp.gate_up_proj")

    biased: list[str] = []
    if kind == "qwen2":
        biased += ATTENTION[:3]
    if kind == "gpt_oss" or config.get("attention_bias"):
        biased += ATTENTION
    if kind == "gpt_oss" or config.get("mlp_bias"):
        biased += [module for module in modules if module.startswith("mlp.")]
    weights = {f"{module}.weight": shape for module, shape in modules.items()}
    return weights | {f"{module}.bias": modules[module][:-1] for module in biased}


def _expert_shapes(config: Config) -> Shapes:
    count, hidden = config.get("num_local_experts") or config["num_experts"], config["hidden_size"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    shapes = [(count, inner, hidden), (count, inner, hidden), (count, hidden, inner)]
    stacks = {f"mlp.experts.{name}": shape for name, shape in zip(EXPERT_PROJECTIONS, shapes, strict=True)}
    return {ROUTERS[config["model_type"]]: (count, hidden), **stacks}


def _fuse(modules: Shapes, parts: tuple[str, ...], fused: str) -> None:
    shapes = [modules.pop(part) for part in parts]
    modules[fused] = (sum(shape[0] for shape in shapes), shapes[0][1])


def _rearranged(weights: Weights, kind: str, widths: Widths) -> Weights:
    for name, tensor in weights.items():
        if kind in ("llama", "mixtral") and name.rpartition(".")[0].endswith(ROTATED):
            weights[name] = pair_halves(tensor, widths.head_dim)
        elif kind == "gemma3_text" and name.endswith("norm.weight"):
            # transformers adds the 1 when it runs.
            weights[name] = add(cast(tensor, "F32"), -1.0)
    if kind == "mixtral":
        moved = {name.replace(".mlp.", ".block_sparse_moe."): tensor for name, tensor in weights.items()}
        return unstacked_experts(moved, MIXTRAL_NAMES)
    if kind == "qwen3_moe":
        return unstacked_experts(weights, {})
    if kind == "gpt_oss":
        return interleaved_experts({name.replace("sinks.weight", "sinks"): tensor for name, tensor in weights.items()})
    return weights
