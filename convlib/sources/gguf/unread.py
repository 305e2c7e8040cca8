"""Taking a GGUF's settings and tensors one by one. Whatever is left over would change the model, and is refused."""

import math
from dataclasses import dataclass
from typing import Any

from convlib.errors import ConvlibError, some
from convlib.formats.gguf import GgufTensor, Header
from convlib.formats.gguf.values import shortest
from convlib.tensor.base import Shape


@dataclass(frozen=True)
class Unread:
    """What has not been restored yet."""

    name: str
    """The file's."""
    architecture: str
    keys: dict[str, Any]
    """The architecture's own, without its name in front."""
    tensors: dict[str, GgufTensor]

    def count(self, key: str, default: int | None = None) -> int:
        """Zero stands for absent, as in llama.cpp."""
        value = self.keys.pop(key, None) or default
        if value != default and (type(value) is not int or value < 0):
            raise self.refusal(f"has {self.architecture}.{key} = {value!r:.40}, and not one positive number")
        return self._present(key, value)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.keys.pop(key, None) or default
        if value != default and (type(value) is not float or not 0 < value < math.inf):
            raise self.refusal(f"has {self.architecture}.{key} = {value!r:.40}, and not one positive float")
        return shortest(self._present(key, value))

    def assume(self, key: str, value: Any) -> None:
        """Accept a key if it says what transformers does anyway."""
        if self.keys.get(key) == value:
            del self.keys[key]

    def tensor(self, name: str, shape: Shape) -> GgufTensor:
        if name not in self.tensors:
            raise self.refusal(f"lacks {name}")
        tensor = self.tensors.pop(name)
        if tensor.shape != shape:
            raise self.refusal(f"has {name} of shape {list(tensor.shape)}, where its keys imply {list(shape)}")
        return tensor

    def check_empty(self) -> None:
        if self.keys:
            raise self.refusal(f"sets {some([f'{self.architecture}.{key}' for key in self.keys], 3)}")
        if self.tensors:
            raise self.refusal(f"holds {some(list(self.tensors), 3)}")

    def refusal(self, fault: str) -> ConvlibError:
        return unrestorable(self.name, fault)

    def _present(self, key: str, value: Any) -> Any:
        if value is None:
            raise self.refusal(f"lacks the key {self.architecture}.{key}")
        return value


def unread(name: str, header: Header) -> Unread:
    architecture = header.text("general.architecture", "")
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): header.get(key) for key in header.metadata if key.startswith(prefix)}
    return Unread(name, architecture, keys, dict(header.tensors))


def unrestorable(name: str, fault: str) -> ConvlibError:
    return ConvlibError(
        f"{name} {fault}, so convlib cannot restore the model for transformers or MLX. "
        "Convert the original weights, or choose the gguf target with no adapter."
    )
