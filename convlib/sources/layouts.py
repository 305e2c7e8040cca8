"""Moving between Hugging Face's tensor names and layouts and those that MLX saves.

MLX's loaders rename, stack, transpose and even shift weights, and save the result. Shapes do not show all of that,
so a model that MLX saved is taken for Hugging Face's only if its architecture is listed here.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from convlib.errors import ConvlibError
from convlib.model import Model
from convlib.model.config import DTYPE_KEYS, TIED, setting
from convlib.tensor.base import Tensor
from convlib.tensor.layout import concatenate, reshape, slice_axis, transpose

# mlx-lm at most drops tensors that are not needed, such as a tied head.
SAME_IN_BOTH = (
    *("cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "glm", "glm4", "granite"),
    *("helium", "hunyuan_v1_dense", "llama", "ministral3", "mistral", "nemotron", "olmo2", "olmo3", "phi", "phi3"),
    *("qwen2", "qwen3", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
STACKED = re.compile(r"(.*)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.weight")
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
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
    model = model if kind == "gemma3" else _unwrapped(model)
    model = RESTORERS[kind](model) if kind in RESTORERS else model
    return replace(model, metadata={**model.metadata, "format": "pt"}, packed=None)


def mlx_layout(model: Model) -> Model:
    """gpt-oss's plain experts under the names that mlx-lm saves, since its loader reads only packed ones."""
    if model.config.get("model_type") != "gpt_oss":
        return model
    tensors = {}
    for name, tensor in model.tensors.items():
        match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)
        if not match:
            tensors[name] = tensor
            continue
        _expect_axes(name, tensor, 2 if match[3] else 3)
        part, rows = ("bias", tensor) if match[3] else ("weight", transpose(tensor, (0, 2, 1)))
        projections = match[2].split("_")
        for index, projection in enumerate(projections):
            tensors[f"{match[1]}.{projection}_proj.{part}"] = slice_axis(rows, 1, index, None, len(projections))
    return replace(model, tensors=tensors)


def _expect_axes(name: str, tensor: Tensor, count: int) -> None:
    if len(tensor.shape) != count:
        raise ConvlibError(f"{name} has the shape {list(tensor.shape)}, but must have {count} axes.")


def _unwrapped(model: Model) -> Model:
    return replace(model, tensors={name.removeprefix(WRAPPER): tensor for name, tensor in model.tensors.items()})


def _unstacked_experts(model: Model, names: Mapping[str, str] | None = None) -> Model:
    tensors = {}
    for name, tensor in model.tensors.items():
        if not (match := STACKED.fullmatch(name)):
            tensors[name] = tensor
            continue
        _expect_axes(name, tensor, 3)
        for expert in range(tensor.shape[0]):
            matrix = reshape(slice_axis(tensor, 0, expert, expert + 1), tensor.shape[1:])
            tensors[f"{match[1]}.experts.{expert}.{names[match[2]] if names else match[2]}.weight"] = matrix
    return replace(model, tensors=tensors)


def _interleaved_experts(model: Model) -> Model:
    """gpt-oss: gate and up alternate in one tensor, and weights are [experts, in, out]."""
    tensors = {}
    for name, tensor in model.tensors.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate|up|down)_proj\.(weight|bias)", name)):
            tensors[name] = tensor
            continue
        experts, projection, part = match.groups()
        _expect_axes(name, tensor, 3 if part == "weight" else 2)
        if projection != "down":
            pair = [f"{experts}.{half}_proj.{part}" for half in ("gate", "up")]
            if absent := [half for half in pair if half not in model.tensors]:
                raise ConvlibError(f"{model.origin.name} has {name} but not {absent[0]}. Download it again.")
            projection, tensor = "gate_up", _alternate_rows([model.tensors[half] for half in pair])
        suffix, tensor = ("_bias", tensor) if part == "bias" else ("", transpose(tensor, (0, 2, 1)))
        tensors[f"{experts}.{projection}_proj{suffix}"] = tensor
    return replace(model, tensors=tensors)


def _alternate_rows(halves: list[Tensor]) -> Tensor:
    pairs = concatenate([reshape(half, (*half.shape[:2], 1, *half.shape[2:])) for half in halves], 2)
    return reshape(pairs, (pairs.shape[0], 2 * pairs.shape[1], *pairs.shape[3:]))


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


RESTORERS: dict[str, Callable[[Model], Model]] = {
    **dict.fromkeys(("olmoe", "qwen2_moe", "qwen3_moe"), _unstacked_experts),
    **dict.fromkeys(("mixtral", "phimoe"), partial(_unstacked_experts, names=MIXTRAL_NAMES)),
    "gemma3": _gemma3,
    "gpt_oss": _interleaved_experts,
}
