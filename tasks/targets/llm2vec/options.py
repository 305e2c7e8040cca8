"""The keys of the `llm2vec` target."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from convlib.errors import ConvlibError
from convlib.sources.location import Location
from convlib.tasks.target import Options

EMBEDDING, FINAL_NORM = "embedding", "final-norm"


def layer_name(number: int) -> str:
    return f"layer-{number:02d}"


@dataclass(frozen=True)
class Layers:
    """A layer's number, a range such as `0-7`, `embedding` or `final-norm`."""

    text: str
    numbers: range

    @classmethod
    def parse(cls, value: Any) -> Self:
        text = str(value).strip().lower().replace("_", "-")
        if text in (EMBEDDING, FINAL_NORM):
            return cls(text, range(0))
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", text)
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(f"expected a number, a range such as 0-7, {EMBEDDING} or {FINAL_NORM}")
        return cls(text, numbers)

    def __str__(self) -> str:
        return self.text


class Llm2VecOptions(Options, frozen=True, kw_only=True):
    branch_adapter: Annotated[Location | None, Meta(description="a LoRA adapter to keep unmerged, as F32 A and B")] = (
        None
    )
    quant: Annotated[
        tuple[Literal["BF16", "Q8_0", "Q6_K", "Q5_K", "Q4_K", "Q4_K_M"], ...],
        Meta(description="type of the matrices, one variant for each; BF16 unless set"),
    ] = ()
    layers: Annotated[
        tuple[Layers, ...], Meta(description="build only these: numbers, ranges such as 0-7, embedding, final-norm")
    ] = ()
    pack: Annotated[bool, Meta(description="write one file of weights, not one for each layer")] = False
    provenance: Annotated[
        Literal["manifest", "embedded"], Meta(description="`embedded` puts the sources' SHA-256 in every header too")
    ] = "manifest"

    def __post_init__(self) -> None:
        if self.dtype not in (None, "bfloat16"):
            raise ConvlibError(f"kimodo.cpp does not load {self.dtype} matrices. Leave out `dtype`, or set `quant`.")
        if self.shard_size:
            raise ConvlibError("llm2vec writes one file for each layer, or one in all. Leave out `shard_size`.")
        if self.pack and self.layers:
            raise ConvlibError("A packed file holds every layer. Leave out `layers` or `pack`.")

    def chosen(self, names: list[str]) -> set[str]:
        """Those of the bundle's files that `layers` asks for."""
        for item in self.layers:
            if item.numbers and layer_name(item.numbers[-1]) not in names:
                raise ConvlibError(f"layers asks for {item}, but the model has layers 0 to {len(names) - 3}.")
        return {name for item in self.layers for name in [*map(layer_name, item.numbers)] or [item.text]} or set(names)
