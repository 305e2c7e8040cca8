"""What `inspect` finds, whatever the format."""

from dataclasses import asdict, dataclass, field
from typing import Any

from convlib.sources.quantized.schemes import Scheme
from convlib.tensor.base import Shape


@dataclass(frozen=True)
class TensorInfo:
    """One tensor, as stored."""

    name: str
    shape: Shape
    dtype: str
    bytes: int
    file: str
    parameters: int
    """A packed weight's are counted with its codes. Its scales have none."""


@dataclass(frozen=True)
class Module:
    name: str
    scheme: Scheme
    parameters: int
    bytes: int


@dataclass(frozen=True)
class Contents:
    source: str
    format: str
    architecture: dict[str, Any]
    files: dict[str, int]
    tensors: list[TensorInfo]
    quantized: list[Module]
    problems: list[str] = field(default_factory=list)
    """Each says how the model is broken."""
    notes: list[str] = field(default_factory=list)
    fates: dict[str, str] = field(default_factory=dict)
    """What a conversion does with each file of the folder."""

    @property
    def parameters(self) -> int:
        return sum(tensor.parameters for tensor in self.tensors)

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float | None:
        return 8 * self.bytes / self.parameters if self.parameters else None

    @property
    def schemes(self) -> dict[Scheme, list[Module]]:
        """The one with the most weights comes first."""
        schemes: dict[Scheme, list[Module]] = {}
        for module in self.quantized:
            schemes.setdefault(module.scheme, []).append(module)
        return dict(sorted(schemes.items(), key=lambda item: -sum(module.parameters for module in item[1])))

    def counts(self, kind: str) -> dict[str, int]:
        """How many tensors have each `suffix` or each `dtype`, the commonest first."""
        counts: dict[str, int] = {}
        for tensor in self.tensors:
            key = tensor.dtype if kind == "dtype" else tensor.name.rpartition(".")[2]
            counts[key] = counts.get(key, 0) + 1
        return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))

    def as_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "format": self.format,
            "architecture": self.architecture,
            "parameters": self.parameters,
            "bytes": self.bytes,
            "bits_per_weight": self.bits_per_weight,
            "files": [{"name": name, "bytes": size} for name, size in self.files.items()],
            "folder": self.fates,
            "suffixes": self.counts("suffix"),
            "dtypes": self.counts("dtype"),
            "quantization": [
                {
                    **asdict(scheme),
                    "parameters": sum(module.parameters for module in modules),
                    "bytes": sum(module.bytes for module in modules),
                    "modules": [module.name for module in modules],
                }
                for scheme, modules in self.schemes.items()
            ],
            "problems": self.problems,
            "notes": self.notes,
            "tensors": [vars(tensor) for tensor in self.tensors],
        }
