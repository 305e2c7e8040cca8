"""Everything that a target plugin needs, in one place. docs/plugins.md describes each name."""

from convlib.artifact import Artifact, Manifest, Plan, Slot, json_artifact
from convlib.errors import ConvlibError
from convlib.formats import gguf
from convlib.formats.gguf import file_parts as gguf_parts
from convlib.formats.safetensors import file_parts as safetensors_parts
from convlib.formats.shards import sharded as safetensors_shards
from convlib.model import Model
from convlib.passes.quantize.ggml import typed as ggml_tensor
from convlib.sources.layouts import hugging_face_layout
from convlib.steps import Awaiting, Computation, Output, Step
from convlib.tasks.side_files import side_files
from convlib.tasks.target import Options, Size, Target
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast, round_to
from convlib.tensor.elementwise import add, arithmetic, multiply
from convlib.tensor.encoding import encode
from convlib.tensor.layout import broadcast, concatenate, reshape, slice_axis, stack, transpose
from convlib.tensor.mlx_encoding import mlx_encoding
from convlib.tensor.stored import constant
from convlib.tensor.tiling import boxes

__all__ = [
    "Artifact",
    "Awaiting",
    "Computation",
    "ConvlibError",
    "Manifest",
    "Model",
    "Options",
    "Output",
    "Plan",
    "Size",
    "Slot",
    "Step",
    "Target",
    "Tensor",
    "add",
    "arithmetic",
    "boxes",
    "broadcast",
    "cast",
    "concatenate",
    "constant",
    "encode",
    "ggml_tensor",
    "gguf",
    "gguf_parts",
    "hugging_face_layout",
    "json_artifact",
    "mlx_encoding",
    "multiply",
    "reshape",
    "round_to",
    "safetensors_parts",
    "safetensors_shards",
    "side_files",
    "slice_axis",
    "stack",
    "transpose",
]
