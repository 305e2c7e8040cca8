"""What the parent and the converter's child send each other, as JSON."""

from typing import NamedTuple

from msgspec import Struct

from convlib.tracer.replaying import Operation

UNKNOWN_SPLITTING = "?"
"""In place of the name of a pre-tokenizer whose hash the converter does not know."""
WEIGHTS = "model.safetensors"


class Source(NamedTuple):
    file: str
    """WEIGHTS for the model's own tensors, or a file beside them such as `2_Dense/model.safetensors`."""
    name: str
    dtype: str
    shape: tuple[int, ...]


class Request(Struct, frozen=True):
    sources: list[Source]
    float_type: str | None
    """The converter's `--outtype` for the language model, or None to leave that out."""
    projector: bool
    flags: list[str]
    answers: dict[str, bytes] = {}
    """The values that an earlier reply asked for."""
    checkout: str = ""
    folder: str = ""
    """It holds the config and the side files. The child adds the weights' headers."""


class Program(NamedTuple):
    """What torch must compute, since convlib has no such operation or would round it otherwise."""

    calls: str
    inputs: list[str]
    """Among the outputs of the reply's `before`."""
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    """Of all its arrays together."""


class Graph(Struct, frozen=True):
    operations: list[Operation] = []
    outputs: dict[str, int] = {}


class Written(NamedTuple):
    type: str
    """One of ggml's."""
    shape: tuple[int, ...]
    output: str
    """The values, or for U8 the finished blocks."""
    sources: list[int]


class File(Struct, frozen=True):
    metadata: dict[str, tuple[int, bytes]]
    """The number of each value's kind, and its bytes."""
    tensors: dict[str, Written]


class Reply(Struct, frozen=True):
    refusal: str = ""
    model: File | None = None
    projector: File | None = None
    projector_refusal: str = ""
    before: Graph = Graph()
    """From the sources to the programs' inputs."""
    programs: list[Program] = []
    after: Graph = Graph()
    """From the sources, followed by the programs' results, to what is written and what is asked."""
    questions: dict[str, list[str]] = {}
    """One output whose values the converter asked for, or two that it compared. It was told zeros meanwhile."""
    unused: list[int] = []
    """The sources that nothing is computed from."""
    files: list[str] = []
    """What the child ran or read, apart from the converter's own code."""
    peak_memory: int = 0
