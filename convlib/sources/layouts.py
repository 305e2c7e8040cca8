"""Moving between Hugging Face's tensor names and layouts and those that MLX saves.

MLX's loaders rename, stack, transpose and even shift weights, and save the result. Shapes do not show all of that,
so a model that MLX saved is taken for Hugging Face's only if its architecture is listed here.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from convlib.errors import ConvlibError
from convlib.model import Model
from convlib.model.config import DTYPE_KEYS, TIED, setting
from convlib.model.names import EXPERT_PROJECTIONS, FUSED_EXPERTS, MIXTRAL_NAMES
from convlib.tensor.base import Tensor
from convlib.tensor.layout import concatenate, reshape, slice_axis, transpose

Tensors = Mapping[str, Tensor]

# mlx-lm at most drops tensors that are not needed, such as a tied head.
SAME_IN_BOTH = (
    *("cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "granite"),
    *("helium", "hunyuan_v1_dense", "llama", "ministral3", "mistral", "nemotron", "olmo2", "olmo3", "phi", "phi3"),
    *("qwen2", "qwen3", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
# mlx-lm stacks these models' experts. Each has Hugging Face's names for the projections, where they differ.
STACKED_BY_MLX = {"olmoe": {}, "qwen2_moe": {}, "qwen3_moe": {}, "mixtral": MIXTRAL_NAMES, "phimoe": MIXTRAL_NAMES}
RESTORERS = (*STACKED_BY_MLX, "gemma3", "gpt_oss")
STACK = re.compile(rf"(.*)\.(?:switch_mlp|experts)\.({'|'.join(EXPERT_PROJECTIONS)})\.(weight|bias)")
FUSED_STACK = re.compile(rf"(.*\.experts)\.({'|'.join(FUSED_EXPERTS)})(_bias)?")
WRAPPER = "language_model."
SHARED_WITH_TEXT = ("bos_token_id", "eos_token_id", "pad_token_id", TIED, *DTYPE_KEYS)


def hugging_face_layout(model: Model) -> Model:
    """The model as transformers and llama.cpp's converter expect it. Only one that MLX saved is changed."""
    from_mlx = model.metadata.get("format") == "mlx" or any(".switch_mlp." in name for name in model.tensors)
    if not from_mlx or not model.config:
        return model
    kind = str(model.config.get("model_type"))
    oddity = next((f" with {key}" for key in ("model_file", "rope_traditional") if model.config.get(key)), "")
    if oddity or kind not in (*SAME_IN_BOTH, *RESTORERS):
        raise ConvlibError(
            f"{model.origin.name} is in MLX's layout, and convlib cannot restore Hugging Face's for the model_type "
            f"{kind!r}{oddity}. Convert the original weights, or choose the mlx target."
        )
    # mlx-vlm wraps text models too.
    model = _gemma3(model) if kind == "gemma3" else _unwrapped(model)
    tensors = model.tensors
    if kind in STACKED_BY_MLX:
        tensors = unstacked_experts(tensors, STACKED_BY_MLX[kind])
    elif kind == "gpt_oss":
        tensors = interleaved_experts(tensors)
    return replace(model, tensors=tensors, metadata={**model.metadata, "format": "pt"}, packed=None)


def mlx_layout(model: Model) -> Model:
    """gpt-oss's plain experts under the names that mlx-lm saves, since its loader reads only packed ones."""
    if model.config.get("model_type") != "gpt_oss":
        return model
    tensors = {}
    for name, tensor in model.tensors.items():
        if not (match := FUSED_STACK.fullmatch(name)):
            tensors[name] = tensor
            continue
        experts, fused, is_bias = match.groups()
        _expect_axes(name, tensor, 2 if is_bias else 3)
        part = "bias" if is_bias else "weight"
        rows = tensor if is_bias else transpose(tensor, (0, 2, 1))
        projections = FUSED_EXPERTS[fused]
        for first, projection in enumerate(projections):
            tensors[f"{experts}.{projection}.{part}"] = slice_axis(rows, 1, first, None, len(projections))
    return replace(model, tensors=tensors)


def unstacked_experts(tensors: Tensors, renamed: Mapping[str, str]) -> dict[str, Tensor]:
    """A matrix for each expert, from the stacks that MLX and GGUF hold."""
    result = {}
    for name, tensor in tensors.items():
        match = STACK.fullmatch(name)
        if not match or match[3] != "weight":
            result[name] = tensor
            continue
        _expect_axes(name, tensor, 3)
        block, projection = match[1], renamed.get(match[2], match[2])
        for expert in range(tensor.shape[0]):
            matrix = reshape(slice_axis(tensor, 0, expert, expert + 1), tensor.shape[1:])
            result[f"{block}.experts.{expert}.{projection}.weight"] = matrix
    return result


def interleaved_experts(tensors: Tensors) -> dict[str, Tensor]:
    """gpt-oss as transformers holds it: gate and up alternate in one tensor, and weights are [experts, in, out]."""
    result = {}
    for name, tensor in tensors.items():
        if not (match := STACK.fullmatch(name)):
            result[name] = tensor
            continue
        block, projection, part = match.groups()
        _expect_axes(name, tensor, 3 if part == "weight" else 2)
        fused = next(fused for fused, projections in FUSED_EXPERTS.items() if projection in projections)
        names = [f"{block}.experts.{each}.{part}" for each in FUSED_EXPERTS[fused]]
        if absent := [each for each in names if each not in tensors]:
            raise ConvlibError(f"The weights have {name} but not {absent[0]}. Download them again.")
        rows = _alternate_rows([tensors[each] for each in names])
        if part == "bias":
            result[f"{block}.experts.{fused}_bias"] = rows
        else:
            result[f"{block}.experts.{fused}"] = transpose(rows, (0, 2, 1))
    return result


def _alternate_rows(stacks: list[Tensor]) -> Tensor:
    spread = [reshape(stack, (*stack.shape[:2], 1, *stack.shape[2:])) for stack in stacks]
    joined = concatenate(spread, 2)
    experts, rows, count, *columns = joined.shape
    return reshape(joined, (experts, rows * count, *columns))


def _expect_axes(name: str, tensor: Tensor, count: int) -> None:
    if len(tensor.shape) != count:
        raise ConvlibError(f"{name} has the shape {list(tensor.shape)}, but must have {count} axes.")


def _unwrapped(model: Model) -> Model:
    return replace(model, tensors={name.removeprefix(WRAPPER): tensor for name, tensor in model.tensors.items()})


def _gemma3(model: Model) -> Model:
    """mlx-vlm keeps the vision tower, with channels last. mlx-lm drops it, which leaves a text model."""
    if patches := next((name for name in model.tensors if name.endswith(".patch_embedding.weight")), None):
        _expect_axes(patches, model.tensors[patches], 4)
        return replace(model, tensors={**model.tensors, patches: transpose(model.tensors[patches], (0, 3, 1, 2))})
    shared = {key: model.config[key] for key in SHARED_WITH_TEXT if key in model.config}
    text = {**shared, **setting(model.config, "text_config", dict)}
    config = {**text, "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    note = "MLX saved this Gemma 3 without its vision tower, so the output is the text model alone."
    return replace(_unwrapped(model), config=config, notes=(*model.notes, note))
