"""What a layer of each architecture holds, under transformers' names and in llama.cpp's layout."""

import math
from collections.abc import Sequence

from convlib.model.config import setting
from convlib.model.layout import ATTENTION, HEAD_NORMS, MLP, NORMS, ROTATED, layer_shapes, pair_neighbours
from convlib.model.llama_cpp import gemma_query_scalar
from convlib.model.names import EXPERT_PROJECTIONS, MIXTRAL_NAMES
from convlib.tasks.targets.gguf.checkpoint import Scope, Weights
from convlib.tasks.targets.gguf.settings import Sizes, count, positive
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast
from convlib.tensor.elementwise import add, multiply
from convlib.tensor.layout import slice_axis, stack, transpose


def llama(layer: Scope, sizes: Sizes) -> Weights:
    has_bias = setting(sizes.config, "mlp_bias", bool, False)
    return layer.norms(sizes.hidden, *NORMS) | _llama_attention(layer, sizes) | _mlp(layer, sizes, has_bias)


def mixtral(layer: Scope, sizes: Sizes) -> Weights:
    block = "block_sparse_moe" if "block_sparse_moe.gate.weight" in layer else "mlp"
    experts = _experts(layer, sizes, sizes.inner, block, tuple(MIXTRAL_NAMES.values()))
    return layer.norms(sizes.hidden, *NORMS) | _llama_attention(layer, sizes) | experts


def qwen2(layer: Scope, sizes: Sizes) -> Weights:
    return layer.norms(sizes.hidden, *NORMS) | _attention(layer, sizes, bias=True) | _mlp(layer, sizes)


def qwen3(layer: Scope, sizes: Sizes) -> Weights:
    return layer.norms(sizes.hidden, *NORMS) | _normed_attention(layer, sizes) | _mlp(layer, sizes)


def qwen3_moe(layer: Scope, sizes: Sizes) -> Weights:
    experts = _experts(layer, sizes, count(sizes.config, "moe_intermediate_size"), "mlp", EXPERT_PROJECTIONS)
    return layer.norms(sizes.hidden, *NORMS) | _normed_attention(layer, sizes) | experts


def gemma3(layer: Scope, sizes: Sizes) -> Weights:
    norms = layer.norms(sizes.hidden, *NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    stored = norms | _normed_attention(layer, sizes) | _mlp(layer, sizes)
    weights = {name: gemma_norm(tensor) if name.endswith("norm.weight") else tensor for name, tensor in stored.items()}
    # The queries' norm makes up for a wrong guess.
    guessed = gemma_query_scalar(sizes, sizes.layers)
    if (ratio := guessed / positive(sizes.config, "query_pre_attn_scalar")) != 1:
        weights["self_attn.q_norm.weight"] = multiply(weights["self_attn.q_norm.weight"], math.sqrt(ratio))
    return weights


def gemma_norm(weight: Tensor) -> Tensor:
    return add(cast(weight, "F32"), 1.0)


def phi3(layer: Scope, sizes: Sizes) -> Weights:
    return (
        layer.norms(sizes.hidden, *NORMS)
        | layer.linear("self_attn.qkv_proj", sizes.queries + 2 * sizes.keys, sizes.hidden)
        | _linears(layer, sizes, ["self_attn.o_proj"])
        | layer.linear("mlp.gate_up_proj", 2 * sizes.inner, sizes.hidden)
        | _linears(layer, sizes, ["mlp.down_proj"])
    )


def gpt_oss(layer: Scope, sizes: Sizes) -> Weights:
    experts, hidden, inner = sizes.experts, sizes.hidden, sizes.inner
    weights = layer.norms(hidden, *NORMS) | _attention(layer, sizes, bias=True, output_bias=True)
    weights["self_attn.sinks.weight"] = layer.take("self_attn.sinks", sizes.heads)
    weights |= layer.linear("mlp.router", experts, hidden, bias=True)
    # The experts are stored input first, with gate and up in alternate outputs.
    fused = transpose(layer.take("mlp.experts.gate_up_proj", experts, hidden, 2 * inner), (0, 2, 1))
    fused_bias = layer.take("mlp.experts.gate_up_proj_bias", experts, 2 * inner)
    halves = (gate_and_up(tensor, alternating=True) for tensor in (fused, fused_bias))
    for module, weight, bias in zip(("mlp.experts.gate_proj", "mlp.experts.up_proj"), *halves, strict=True):
        weights[f"{module}.weight"], weights[f"{module}.bias"] = weight, bias
    down = "mlp.experts.down_proj"
    weights[f"{down}.weight"] = transpose(layer.take(down, experts, inner, hidden), (0, 2, 1))
    weights[f"{down}.bias"] = layer.take(f"{down}_bias", experts, hidden)
    return weights


def gate_and_up(fused: Tensor, alternating: bool) -> tuple[Tensor, Tensor]:
    """The two stacks in [experts, outputs, ...], whose outputs alternate or come one half after the other."""
    if alternating:
        return slice_axis(fused, 1, 0, None, 2), slice_axis(fused, 1, 1, None, 2)
    half = fused.shape[1] // 2
    return slice_axis(fused, 1, 0, half), slice_axis(fused, 1, half)


def _linears(layer: Scope, sizes: Sizes, modules: Sequence[str], bias: bool = False) -> Weights:
    shapes = layer_shapes(sizes)
    weights: Weights = {}
    for module in modules:
        rows, columns = shapes[module]
        weights |= layer.linear(module, rows, columns, bias)
    return weights


def _attention(layer: Scope, sizes: Sizes, bias: bool = False, output_bias: bool = False) -> Weights:
    *inputs, output = ATTENTION
    return _linears(layer, sizes, inputs, bias) | _linears(layer, sizes, [output], output_bias)


def _normed_attention(layer: Scope, sizes: Sizes) -> Weights:
    return _attention(layer, sizes) | layer.norms(sizes.head_dim, *HEAD_NORMS)


def _llama_attention(layer: Scope, sizes: Sizes) -> Weights:
    bias = setting(sizes.config, "attention_bias", bool, False)
    # Qwen models that were renamed to Llama have every bias but the output's, which transformers then takes as zero.
    weights = _attention(layer, sizes, bias, output_bias=bias and "self_attn.o_proj.bias" in layer)
    for name, tensor in weights.items():
        if name.startswith(ROTATED):
            weights[name] = pair_neighbours(tensor, sizes.head_dim)
    return weights


def _mlp(layer: Scope, sizes: Sizes, bias: bool = False) -> Weights:
    return _linears(layer, sizes, MLP, bias)


def _experts(layer: Scope, sizes: Sizes, inner: int, block: str, projections: tuple[str, ...]) -> Weights:
    """The router and the stacked experts. They are stored one by one, or fused as transformers 5 holds them."""
    router = layer.linear(f"{block}.gate", sizes.experts, sizes.hidden)
    experts = layer.under(f"{block}.experts.")
    if "gate_up_proj" in experts:
        fused = experts.take("gate_up_proj", sizes.experts, 2 * inner, sizes.hidden)
        down = experts.take("down_proj", sizes.experts, sizes.hidden, inner)
        stacks = [*gate_and_up(fused, alternating=False), down]
    else:
        shapes = [(inner, sizes.hidden), (inner, sizes.hidden), (sizes.hidden, inner)]
        stacks = [
            stack([experts.take(f"{number}.{projection}.weight", *shape) for number in range(sizes.experts)])
            for projection, shape in zip(projections, shapes, strict=True)
        ]
    return router | {
        f"mlp.experts.{name}.weight": tensor for name, tensor in zip(EXPERT_PROJECTIONS, stacks, strict=True)
    }
