"""What a tensor's name means: the embedding, the head, a layer or an expert. No other module decides that."""

import re
from collections.abc import Iterable
from typing import NamedTuple

EMBEDDING_MODULES = (
    *("embed_tokens", "tok_embeddings", "word_embeddings", "embed_in", "wte", "shared"),
    *("embeddings", "embedding"),
)
EMBEDDING_BY_BACKBONE = {"transformer": "wte", "backbone": "embeddings", "gpt_neox": "embed_in"}
EMBEDDING_BY_TYPE = {"bloom": "word_embeddings", "falcon": "word_embeddings", "internlm2": "tok_embeddings"}
HEAD_MODULES = ("lm_head", "embed_out", "output")
# Other towers name their layers and embeddings as the language model does.
OTHER_TOWERS = re.compile(r"vision|visual|audio|projector|connector|mtp")
IN_LAYER = re.compile(r"(?:^|\.)(?:layers|layer|h|blocks|block)\.([0-9]+)\.(.+)")
# Tables that a checkpoint may store and every loader computes again.
RECOMPUTED = re.compile(r".*\.rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)")

EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The stacks that transformers 5 holds, in the order in which PEFT wraps them, innermost first."""


class InLayer(NamedTuple):
    number: int
    rest: str
    """The name within the layer, such as `mlp.up_proj.weight`."""


def in_layer(name: str) -> InLayer | None:
    """Where a tensor or module lies in a stack of layers, if it does."""
    match = IN_LAYER.search(name)
    return InLayer(int(match[1]), match[2]) if match else None


def expert_stacks(names: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    """The names of experts 0, 1, 2... that are stored one by one, by what comes before and after the number."""
    numbered: dict[tuple[str, str], dict[str, str]] = {}
    for name in names:
        before, found, rest = name.partition(".experts.")
        number, dot, after = rest.partition(".")
        if dot:
            numbered.setdefault((before + found, dot + after), {})[number] = name
    ordered = {around: [members.get(str(at), "") for at in range(len(members))] for around, members in numbered.items()}
    return {around: members for around, members in ordered.items() if all(members)}


def in_other_tower(name: str) -> bool:
    return OTHER_TOWERS.search(name) is not None


def is_embedding(name: str) -> bool:
    """Whether the name is that of a table of token embeddings."""
    return _is_weight_of(name, EMBEDDING_MODULES)


def is_head(name: str) -> bool:
    return _is_weight_of(name, HEAD_MODULES) and not in_other_tower(name)


def embedding_and_head(names: Iterable[str]) -> tuple[str | None, str | None]:
    """The language model's, of those that are stored. Other towers' lie deeper."""
    endings = tuple(f"{module}.weight" for module in (*EMBEDDING_MODULES, *HEAD_MODULES))
    candidates = [name for name in names if name.endswith(endings)]
    embedding = min(filter(is_embedding, candidates), key=_depth, default=None)
    head = min(filter(is_head, candidates), key=_depth, default=None)
    return embedding, head


def head_beside(embedding: str) -> str:
    """What transformers calls the head of a model that stores only this embedding."""
    return "language_model.lm_head.weight" if embedding.startswith("language_model.model.") else "lm_head.weight"


def embedding_beside(names: Iterable[str], model_type: str) -> str | None:
    """What transformers calls the embedding of a model with these layers."""
    places = (IN_LAYER.search(name) for name in names if not in_other_tower(name))
    place = next(filter(None, places), None)
    if not place:
        return None
    backbone = place.string[: place.start()]
    module = EMBEDDING_BY_TYPE.get(model_type) or EMBEDDING_BY_BACKBONE.get(backbone, "embed_tokens")
    return f"{backbone}.{module}.weight".removeprefix(".")


def _is_weight_of(name: str, modules: tuple[str, ...]) -> bool:
    path, _, part = name.rpartition(".")
    return part == "weight" and path.rpartition(".")[2] in modules and not in_layer(name)


def _depth(name: str) -> tuple[bool, int, str]:
    return in_other_tower(name), name.count("."), name
