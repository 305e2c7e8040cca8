"""Making the config tell the truth about the head.

Many tied models store their head a second time, and some fine-tunes train it apart but leave the config as it was.
Only the values tell the two apart, so transformers goes by those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from convlib.model import Model
from convlib.model.config import TIED, text_config, with_text_setting
from convlib.model.names import embedding_and_head, embedding_beside, in_layer
from convlib.model.tying import predicts_tokens
from convlib.steps import Awaiting, Computation, Output, after
from convlib.tensor.base import TILE_ELEMENTS, Tensor
from convlib.tensor.cast import cast
from convlib.tensor.tiling import boxes


@dataclass(frozen=True, eq=False, repr=False)
class CompareHead(Computation):
    embedding: Tensor
    head: Tensor

    @property
    def name(self) -> str:
        return "compare-head"

    @property
    def outputs(self) -> Mapping[str, Output]:
        return {"differs": Output((), "BOOL")}

    @property
    def working_bytes(self) -> int:
        return 32 * TILE_ELEMENTS

    def compute(self) -> Mapping[str, np.ndarray]:
        for box in boxes(self.head.shape, TILE_ELEMENTS):
            if self.embedding.numpy(box).tobytes() != self.head.numpy(box).tobytes():
                return {"differs": np.array(True)}
        return {"differs": np.array(False)}


def head_differs(tensors: Mapping[str, Tensor]) -> bool | Awaiting[bool]:
    """Whether a head is stored that is no copy of the embedding."""
    embedding_name, head_name = embedding_and_head(tensors)
    if not embedding_name or not head_name:
        return False
    embedding, head = tensors[embedding_name], tensors[head_name]
    if embedding is head or embedding.shape != head.shape or len(head.shape) != 2:
        return False
    if embedding.dtype != head.dtype:
        embedding, head = cast(embedding, "F32"), cast(head, "F32")
    step = CompareHead(embedding, head)
    return Awaiting([step], lambda: bool(step.result("differs")), guess=lambda: False)


def settle_tying(model: Model) -> Model | Awaiting[Model]:
    """The model, with a config that says it is untied if it stores a head of its own."""
    embedding, head = embedding_and_head(model.tensors)
    stated = text_config(model.config).get(TIED)
    if not head or not model.config or stated is False:
        return model
    if not embedding and (renamed := _with_head_as_embedding(model, head)):
        return renamed
    untied = with_text_setting(model.config, TIED, False)
    if stated is None:
        # mlx-lm would take silence for tied, and drop the head.
        return replace(model, config=untied) if head.endswith("lm_head.weight") else model
    parted = replace(model, config=untied, tied_in_config_alone=True)
    return after(head_differs(model.tensors), lambda differs: parted if differs else model)


def _with_head_as_embedding(model: Model, head: str) -> Model | None:
    """Of two names for one tied weight, some programs save the head's."""
    weight = model.tensors[head]
    outside_layers = (tensor for name, tensor in model.tensors.items() if name != head and not in_layer(name))
    # Another table of that shape is an embedding under a name of the model's own.
    has_table = any(tensor.shape == weight.shape for tensor in outside_layers)
    embedding = embedding_beside(model.tensors, str(model.config.get("model_type")))
    if has_table or not embedding or not model.config.get("architectures") or not predicts_tokens(model):
        return None
    tensors = {embedding if name == head else name: tensor for name, tensor in model.tensors.items()}
    stated = text_config(model.config).get(TIED)
    return replace(
        model, tensors=tensors, config=model.config if stated else with_text_setting(model.config, TIED, True)
    )
