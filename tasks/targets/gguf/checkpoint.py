"""Taking a checkpoint's tensors by name and shape, and naming them as llama.cpp does.

A tensor that is missing, has another shape than the config implies, or is left over, is an error.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from convlib.errors import ConvlibError, some
from convlib.model.names import RECOMPUTED, embedding_and_head, in_other_tower
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS

Weights = dict[str, Tensor]

EMBEDDING = "embed_tokens.weight"


@dataclass(frozen=True)
class Scope:
    """The tensors under a prefix. All scopes of a checkpoint share `left`, the tensors not yet taken."""

    left: Weights
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.left

    def under(self, prefix: str) -> "Scope":
        return Scope(self.left, self.prefix + prefix)

    def take(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        if name not in self.left:
            raise ConvlibError(f"The weights lack {name}, which config.json calls for. Check that both are complete.")
        tensor = self.left.pop(name)
        if tensor.shape != shape:
            raise ConvlibError(
                f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}. "
                "Use the config that came with the weights."
            )
        if tensor.dtype not in FLOATS:
            raise ConvlibError(f"{name} is {tensor.dtype}. Save the model as BF16, F16 or F32.")
        return tensor

    def linear(self, module: str, rows: int, columns: int, bias: bool = False) -> Weights:
        shapes = {f"{module}.weight": (rows, columns), **({f"{module}.bias": (rows,)} if bias else {})}
        return {name: self.take(name, *shape) for name, shape in shapes.items()}

    def norms(self, width: int, *modules: str) -> Weights:
        return {f"{module}.weight": self.take(f"{module}.weight", width) for module in modules}


def backbone(tensors: Mapping[str, Tensor]) -> Scope:
    """The language model, whichever class saved it."""
    embedding, _ = embedding_and_head(tensors)
    prefix = embedding.removesuffix(EMBEDDING) if embedding and embedding.endswith(EMBEDDING) else "model."
    return Scope(dict(tensors), prefix)


def check_all_taken(scope: Scope, architecture: str, sees: bool) -> None:
    left = [name for name in scope.left if not RECOMPUTED.fullmatch(name)]
    if strays := [name for name in left if not (sees and in_other_tower(name))]:
        raise ConvlibError(
            f"llama.cpp's {architecture} has no place for {some(strays, 3)}. "
            "Check that config.json belongs to these weights, or choose another target."
        )
