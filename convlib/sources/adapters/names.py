"""Finding the model's tensor that an adapter's key means.

Keys follow the classes that were wrapped for training, so they often have a prefix more or fewer than the checkpoint.
"""

from collections.abc import Iterable
from functools import cached_property

from convlib.errors import ConvlibError, some
from convlib.model import Model
from convlib.sources.config import TIED, text_config
from convlib.sources.tying import embedding_and_head, head_differs

WRAPPERS = {"base_model", "_orig_mod", "model", "language_model", "text_model", "transformer", "backbone"}
# Modules that transformers renames on loading.
RENAMED = {".block_sparse_moe.": ".mlp.", ".vision_tower.vision_model.": ".vision_tower."}
HAS_A_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Names:
    """A model's tensor names, with that of a head which is tied and so not stored."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.embedding, self.head = embedding_and_head(model.tensors)
        stated = text_config(model.config).get(TIED)
        architectures = model.config.get("architectures")
        predicts = not architectures or any(ending in str(architectures) for ending in HAS_A_HEAD)
        self.tied_in_config_alone = bool(stated) and head_differs(model.tensors)
        tied = stated and not self.tied_in_config_alone if self.head else stated is not False and predicts
        self.tied = bool(self.embedding and tied)
        if self.tied and not self.head:
            nested = str(self.embedding).startswith("language_model.model.")
            self.head = "language_model.lm_head.weight" if nested else "lm_head.weight"

    def find(self, key: str) -> str | None:
        if key in self.model.tensors:
            return key
        found = self._by_core.get(self._core(key), [])
        if len(found) > 1:
            raise ConvlibError(f"{key} could mean {' or '.join(found[:2])}. Rename it in the adapter.")
        return found[0] if found else None

    def shape(self, name: str) -> tuple[int, ...]:
        return self.model.tensors[name if name in self.model.tensors else str(self.embedding)].shape

    def unmatched(self, keys: Iterable[str]) -> ConvlibError:
        return ConvlibError(
            f"No weight of {self.model.origin.name} goes with {some(sorted(keys), 3)}, which would have no effect. "
            "Use the model that the adapter was trained on."
        )

    @cached_property
    def _by_core(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in dict.fromkeys([*self.model.tensors, *filter(None, [self.head])]):
            index.setdefault(self._core(name), []).append(name)
        return index

    def _core(self, name: str) -> str:
        name = f".{name}"
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        parts = name[1:].split(".")
        while len(parts) > 1 and (parts[0] in WRAPPERS or parts[0] == self.model.config.get("model_type")):
            del parts[0]
        return ".".join(parts)
