"""Finding the model's tensor that an adapter's key means.

Keys follow the classes that were wrapped for training, so they often have a prefix more or fewer than the checkpoint.
"""

from collections.abc import Iterable
from functools import cached_property

from convlib.errors import ConvlibError, some
from convlib.model import Model
from convlib.model.names import embedding_and_head, head_beside
from convlib.model.tying import is_tied

WRAPPERS = {"base_model", "_orig_mod", "model", "language_model", "text_model", "transformer", "backbone"}
# Modules that transformers renames on loading.
RENAMED = {".block_sparse_moe.": ".mlp.", ".vision_tower.vision_model.": ".vision_tower."}


class Names:
    """A model's tensor names, with that of a head which is tied and so not stored."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.embedding, self.head = embedding_and_head(model.tensors)
        self.tied = is_tied(model)
        if self.tied and not self.head:
            self.head = head_beside(str(self.embedding))

    def find(self, key: str) -> str | None:
        if key in self.model.tensors:
            return key
        found = self._by_core.get(self._core(key), [])
        if len(found) > 1:
            raise ConvlibError(f"{key} could mean {' or '.join(found[:2])}. Rename it in the adapter.")
        return found[0] if found else None

    def shape(self, name: str) -> tuple[int, ...]:
        is_tied_head = name not in self.model.tensors
        return self.model.tensors[str(self.embedding) if is_tied_head else name].shape

    def unmatched(self, keys: Iterable[str]) -> ConvlibError:
        return ConvlibError(
            f"No weight of {self.model.origin.name} goes with {some(sorted(keys), 3)}, which would have no effect. "
            "Use the model that the adapter was trained on."
        )

    @cached_property
    def _by_core(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self.model.tensors:
            index.setdefault(self._core(name), []).append(name)
        if self.head and self.head not in self.model.tensors:
            index.setdefault(self._core(self.head), []).append(self.head)
        return index

    def _core(self, name: str) -> str:
        """The name as transformers has it after loading, without the prefixes of any wrapping classes."""
        name = f".{name}"
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        parts = name[1:].split(".")
        while len(parts) > 1 and (parts[0] in WRAPPERS or parts[0] == self.model.config.get("model_type")):
            del parts[0]
        return ".".join(parts)
