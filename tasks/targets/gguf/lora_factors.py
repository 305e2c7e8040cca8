"""An adapter's A and B for each of llama.cpp's matrices, which B @ A changes as the adapter changes the source's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convlib.errors import ConvlibError
from convlib.model.layout import ROTATED, pair_neighbours
from convlib.model.names import FUSED_EXPERTS, MIXTRAL_NAMES, in_layer, in_other_tower
from convlib.passes.adapters.changes import LowRank
from convlib.passes.adapters.names import Names
from convlib.tasks.targets.gguf.layers import gate_and_up
from convlib.tasks.targets.gguf.lora_limits import MERGE_INSTEAD
from convlib.tasks.targets.gguf.translate import Translation
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.cast import cast
from convlib.tensor.elementwise import multiply
from convlib.tensor.layout import broadcast, concatenate, stack, transpose
from convlib.tensor.stored import constant

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# One expert's weight, or a stack under MLX's name or transformers'.
EXPERTS = re.compile(r"\w+\.(?:experts|switch_mlp)\.(?:(?P<number>[0-9]+)\.)?(?P<projection>\w+)(?P<weight>\.weight)?")
FROM_MIXTRAL = {theirs: usual for usual, theirs in MIXTRAL_NAMES.items()}


class Factors(NamedTuple):
    """In F32. A stack of experts has an axis more in front."""

    b: Tensor
    """[outputs, rank], with the scale folded in."""
    a: Tensor
    """[rank, inputs]"""


def gguf_factors(pairs: Sequence[LowRank], names: Names, base: Translation) -> dict[str, Factors]:
    """One adapter's factors, by the name of the weight in the base's GGUF."""
    renamed = {source: name for name, sources in base.source_names.items() for source in sources}
    found: dict[str, Factors] = {}
    experts: dict[str, dict[int, Factors]] = defaultdict(dict)
    for pair in pairs:
        pair.fitted(names.shape(pair.name))
        b, a = cast(pair.left, "F32"), cast(pair.right, "F32")
        factors = Factors(multiply(b, pair.scale), a)
        if pair.name in (names.embedding, names.head):
            found |= dict.fromkeys(_vocabulary_weights(pair, names, base), factors)
            continue
        place = in_layer(pair.name)
        if not place or in_other_tower(pair.name):
            raise _no_place(pair)
        for module, expert, part in _in_layer(place.rest, factors, base):
            name = renamed.get(f"model.layers.{place.number}.{module}.weight")
            if not name or len(base.weights[name].shape) < 2:
                raise _no_place(pair)
            if expert is None:
                found[name] = part
            else:
                experts[name][expert] = part
    return found | {name: _stacked(held, base.weights[name].shape) for name, held in experts.items()}


def lora_tensors(adapters: Sequence[Mapping[str, Factors]], base: Translation) -> dict[str, Tensor]:
    """The file's tensors, in the base's order. Adapters add up when their factors are joined along the rank."""
    tensors = {}
    for name in base.weights:
        if parts := [factors[name] for factors in adapters if name in factors]:
            b, a = _joined(parts)
            if name == EMBEDDING:
                # llama.cpp looks a token up in lora_a, and multiplies that row by lora_b.
                a, b = b, transpose(a, (1, 0))
            tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = a, b
    return tensors


def _vocabulary_weights(pair: LowRank, names: Names, base: Translation) -> tuple[str, ...]:
    if HEAD not in base.weights:
        # A tied head is the embedding under its own name, so llama.cpp tries the embedding's factors on it and aborts.
        raise ConvlibError(
            f"It adapts {pair.key}, and llama.cpp cannot adapt the embedding or the head of a model that ties them. "
            + MERGE_INSTEAD
        )
    if pair.shared and names.tied:
        return EMBEDDING, HEAD
    return (EMBEDDING,) if pair.name == names.embedding else (HEAD,)


def _in_layer(name: str, factors: Factors, base: Translation) -> Iterator[tuple[str, int | None, Factors]]:
    """The modules that a layer's weight becomes, each with the number of its expert if it is one of a stack."""
    match = EXPERTS.fullmatch(name)
    if not match:
        if base.traits.architecture == "llama" and name.startswith(ROTATED):
            factors = Factors(pair_neighbours(factors.b, base.head_dim), factors.a)
        yield name.removesuffix(".weight"), None, factors
    elif match["weight"]:
        projection = FROM_MIXTRAL.get(match["projection"], match["projection"])
        yield f"mlp.experts.{projection}", int(match["number"]) if match["number"] else None, factors
    elif match["projection"] in FUSED_EXPERTS:
        is_gpt_oss = base.traits.architecture == "gpt-oss"
        b, a = _transposed(factors) if is_gpt_oss else factors
        projections = FUSED_EXPERTS[match["projection"]]
        parts = gate_and_up(b, alternating=is_gpt_oss) if len(projections) == 2 else (b,)
        for projection, part in zip(projections, parts, strict=True):
            yield f"mlp.experts.{projection}", None, Factors(part, a)
    else:
        yield name, None, factors


def _no_place(pair: LowRank) -> ConvlibError:
    return ConvlibError(
        f"It adapts {pair.key}, and llama.cpp adapts only the language model's matrices. {MERGE_INSTEAD}"
    )


def _stacked(experts: Mapping[int, Factors], shape: Shape) -> Factors:
    """Zeros fill up a lower rank, and stand for an expert that was not adapted."""
    count, outputs, inputs = shape
    rank = max(factors.a.shape[0] for factors in experts.values())
    filled = []
    for number in range(count):
        parts = [experts[number]] if number in experts else []
        if lacking := rank - sum(part.a.shape[0] for part in parts):
            zero = constant(np.zeros((), np.float32))
            parts.append(Factors(broadcast(zero, (outputs, lacking)), broadcast(zero, (lacking, inputs))))
        filled.append(_joined(parts))
    return Factors(stack([each.b for each in filled]), stack([each.a for each in filled]))


def _joined(parts: Sequence[Factors]) -> Factors:
    last = len(parts[0].b.shape) - 1
    return Factors(concatenate([part.b for part in parts], last), concatenate([part.a for part in parts], last - 1))


def _transposed(factors: Factors) -> Factors:
    """The factors of the stack with each matrix transposed."""
    return Factors(transpose(factors.a, (0, 2, 1)), transpose(factors.b, (0, 2, 1)))
