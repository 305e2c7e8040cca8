"""The tensors of each file of a bundle. Every weight of the model but its head is in one, or the model is refused."""

from dataclasses import dataclass

import numpy as np

from convlib.errors import ConvlibError, some
from convlib.formats.gguf import TYPES, GgufTensor
from convlib.model import Model, layout
from convlib.model.names import RECOMPUTED
from convlib.passes.adapters import blamed_on, read_changes
from convlib.passes.adapters.changes import LowRank
from convlib.passes.adapters.names import Names
from convlib.passes.quantize.ggml import typed
from convlib.tasks.targets.llm2vec.geometry import BRANCH_RANK, BRANCH_SCALE
from convlib.tasks.targets.llm2vec.options import EMBEDDING, FINAL_NORM, layer_name
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.cast import cast, round_to
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.elementwise import multiply
from convlib.tensor.layout import broadcast, concatenate
from convlib.tensor.stored import constant

# kimodo.cpp's name for each module of a layer.
NORMS = dict(zip(("attn_norm", "ffn_norm"), layout.NORMS, strict=True))
PROJECTIONS = {
    module.replace("self_attn.", "attn_").replace("mlp.", "ffn_"): module for module in (*layout.ATTENTION, *layout.MLP)
}
# kimodo.cpp's own recipe, the same in every layer. What is not listed is Q4_K.
Q4_K_M = {
    **dict.fromkeys(("token_embedding", "attn_q_proj", "attn_k_proj"), "Q5_K"),
    **dict.fromkeys(("attn_v_proj", "ffn_down_proj"), "Q6_K"),
}


@dataclass(frozen=True)
class Component:
    name: str
    """Its file, without `.gguf`."""
    kind: str
    tensors: dict[str, GgufTensor]


@dataclass(frozen=True)
class Bundle:
    components: list[Component]
    rank: int
    """The highest of the branch."""
    notes: list[str]


class _Weights:
    """Hands out the model's weights and the branch's pairs, and keeps track of those left."""

    def __init__(self, names: Names, quant: str, pairs: dict[str, LowRank]) -> None:
        self.names, self.quant, self.pairs = names, quant, pairs
        self.left = dict(names.model.tensors)

    def take(self, module: str, axes: int) -> tuple[str, Tensor]:
        name = self.names.find(f"model.{module}.weight")
        if not name or len(self.left[name].shape) != axes or self.left[name].dtype not in FLOATS:
            raise ConvlibError(f"llm2vec takes models laid out like Llama, and this has no such {module}.weight.")
        # kimodo.cpp quantizes a bundle of BF16, so its codes come from the merged weights after this rounding.
        return name, round_to(self.left.pop(name), "BF16")

    def norm(self, module: str) -> GgufTensor:
        return typed(self.take(module, 1)[1], "BF16")

    def matrix(self, role: str, name: str, weight: Tensor) -> GgufTensor:
        kind = Q4_K_M.get(role, "Q4_K") if self.quant == "Q4_K_M" else self.quant
        if weight.shape[1] % (block := TYPES[kind].block_size):
            raise ConvlibError(
                f"{name} has rows of {weight.shape[1]}, which {kind}'s blocks of {block} do not divide. "
                "Choose another `quant`."
            )
        return typed(weight, kind)

    def layer(self, number: int) -> Component:
        tensors = {f"{role}.weight": self.norm(f"layers.{number}.{module}") for role, module in NORMS.items()}
        for role, module in PROJECTIONS.items():
            name, weight = self.take(f"layers.{number}.{module}", 2)
            a, b = _factors(weight.shape, self.pairs.pop(name, None))
            tensors[f"{role}_base.weight"] = self.matrix(role, name, weight)
            tensors[f"{role}_lora_a.weight"], tensors[f"{role}_lora_b.weight"] = typed(a, "F32"), typed(b, "F32")
        return Component(layer_name(number), "transformer_layer", tensors)


def components(model: Model, branch: Model | None, layers: int, quant: str) -> Bundle:
    """The embedding, each layer, then the final norm."""
    names = Names(model)
    pairs = _branch_pairs(names, branch) if branch else {}
    rank = max([BRANCH_RANK, *(pair.right.shape[0] for pair in pairs.values())])
    scales = sorted({pair.scale for pair in pairs.values()} - {BRANCH_SCALE})
    weights = _Weights(names, quant, pairs)
    embedding = weights.matrix("token_embedding", *weights.take("embed_tokens", 2))
    bundle = [
        Component(EMBEDDING, "token_embedding", {"token_embedding.weight": embedding}),
        *map(weights.layer, range(layers)),
        Component(FINAL_NORM, "final_norm", {"final_norm.weight": weights.norm("norm")}),
    ]
    if unplaced := [name for name in weights.left if name != names.head and not RECOMPUTED.fullmatch(name)]:
        raise ConvlibError(f"A bundle has no place for {some(unplaced, 3)}. llm2vec takes models laid out like Llama.")
    if pairs:
        raise ConvlibError(f"A branch has no place for LoRA on {some(pairs, 3)}. List this adapter in `adapters`.")
    notes = []
    if scales:
        notes.append(f"The branch's scale ({some(f'{s:g}' for s in scales)}) is folded into B, as kimodo.cpp's is 2.")
    head = weights.left.get(str(names.head))
    if head and any(leaf.file not in model.weight_files for leaf in head.leaves):
        notes.append(f"A bundle has no head, so what the adapters do to {names.head} is left out.")
    return Bundle(bundle, rank, notes)


def _branch_pairs(names: Names, branch: Model) -> dict[str, LowRank]:
    pairs = {}
    with blamed_on(branch):
        for change in read_changes(names, branch):
            if not isinstance(change, LowRank) or change.magnitude:
                raise ConvlibError(f"A branch holds only A and B, and {change.key} needs more. List it in `adapters`.")
            change.fitted(names.shape(change.name))
            pairs[change.name] = change
    return pairs


def _factors(shape: Shape, pair: LowRank | None) -> tuple[Tensor, Tensor]:
    """A and B for kimodo.cpp's scale. Zeros fill a lower rank, or stand for a pair that is absent."""
    rows, columns = shape
    a, b = ([cast(pair.right, "F32")], [cast(pair.left, "F32")]) if pair else ([], [])
    if pair and pair.scale != BRANCH_SCALE:
        b = [multiply(b[0], pair.scale / BRANCH_SCALE)]
    if (lacking := BRANCH_RANK - (pair.right.shape[0] if pair else 0)) > 0:
        zero = constant(np.zeros((), np.float32))
        a.append(broadcast(zero, (lacking, columns)))
        b.append(broadcast(zero, (rows, lacking)))
    return concatenate(a, 0), concatenate(b, 1)
