"""What a target plugin implements: its keys, and a pure function from a Model to a Plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from convlib.artifact import Plan
from convlib.model import Model
from convlib.options import Options, Size
from convlib.steps import Awaiting

__all__ = ["Options", "Size", "Target"]


class Target(ABC):
    """Found through the entry-point group `convlib.targets`, or named in a recipe as `file.py:Name`."""

    options: ClassVar[type[Options]] = Options
    merges_adapters: ClassVar[bool] = True
    """If false, the Model's tensors are the base's own, and `adapters` holds the adapters as they are stored."""
    takes_gguf: ClassVar[bool] = False
    """If true, a GGUF source with no adapter arrives as it is stored, in the Model's `gguf`."""

    def variants(self, options: Any) -> Mapping[str, Any]:
        """The options of each output folder, by variant name such as `4bit`. A sole variant may be unnamed."""
        return {"": options}

    def planning_memory(self, model: Model, options: Any) -> int:
        """The bytes that `plan` may take, if it starts a large process. A `memory` that is set lower is refused."""
        return 0

    @abstractmethod
    def plan(self, model: Model, options: Any) -> Plan | Awaiting[Plan]:
        """The files of one variant. It computes no output and writes nothing.

        Quantized weights arrive decoded and adapters merged, both lazily. Variants are given the same Model.
        A plan that depends on the weights' values returns an Awaiting of the Steps that look at them.
        """
