"""Rotary embeddings. Each kind of scaling is written so that llama.cpp computes what transformers does."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from convlib.errors import ConvlibError
from convlib.formats.gguf import f32, string, u32
from convlib.model.config import Config, setting
from convlib.model.llama_cpp import llama3_divisors, yarn_magnitude
from convlib.tasks.targets.gguf.settings import Settings, Sizes, count, positive, unsupported
from convlib.tensor.base import Tensor
from convlib.tensor.stored import constant

ORIGINAL = "original_max_position_embeddings"
YARN_BETAS = {"beta_fast": 32.0, "beta_slow": 1.0}
# Their graphs take a divisor for each frequency, which can spell any scaling.
TAKE_DIVISORS = ("llama", "mistral", "mixtral")


def rope_settings(sizes: Sizes, kinds: Sequence[str]) -> Settings:
    """`kinds` are the scalings that llama.cpp has for the architecture."""
    rope = _parameters(sizes)
    kind = rope_kind(rope)
    # Phi-3's first releases have other names for LongRoPE.
    if kind in ("su", "yarn") and sizes.config["model_type"] == "phi3":
        kind = "longrope"
    if kind not in ("default", *kinds):
        raise unsupported(f"config.json has the rope type {kind!r} for a {sizes.config['model_type']} model")
    scaled = SCALINGS[kind](rope, sizes)
    return Settings({"rope.freq_base": f32(positive(rope, "rope_theta")), **scaled.keys}, scaled.tensors)


def rope_kind(rope: Config) -> str:
    return setting(rope, "rope_type", str, setting(rope, "type", str, "default"))


def rotated_dims(sizes: Sizes) -> int:
    dims = int(sizes.head_dim * positive(_parameters(sizes), "partial_rotary_factor", 1.0))
    if dims % 2 or not 0 < dims <= sizes.head_dim:
        raise ConvlibError(
            f"partial_rotary_factor in config.json must rotate whole pairs of a head, not {dims} values."
        )
    return dims


def original_context(sizes: Sizes) -> int:
    """As in transformers, Phi-3's top-level spelling wins."""
    return count(sizes.config, ORIGINAL, count(_parameters(sizes), ORIGINAL, sizes.context))


def _parameters(sizes: Sizes) -> Config:
    shared = {key: sizes.config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return shared | setting(sizes.config, "rope_scaling", dict, {})


def _unscaled(rope: Config, sizes: Sizes) -> Settings:
    return Settings()


def _linear(rope: Config, sizes: Sizes) -> Settings:
    return Settings({"rope.scaling.type": string("linear"), "rope.scaling.factor": f32(positive(rope, "factor"))})


def _yarn(rope: Config, sizes: Sizes) -> Settings:
    """llama.cpp's own YaRN has fixed betas, and rounds the bounds between which it blends."""
    original, model_type = original_context(sizes), sizes.config["model_type"]
    factor = positive(rope, "factor", sizes.context / original)
    magnitude = yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_magnitude(factor, positive(rope, key)) for key in ("mscale", "mscale_all_dim"))
        magnitude = above / below
    magnitude = positive(rope, "attention_factor", magnitude)

    unusual = [key for key, fixed in YARN_BETAS.items() if rope.get(key) and positive(rope, key) != fixed]
    # No GGUF can give gpt-oss the unrounded bounds that all of its releases have.
    if not rope.get("truncate", True) and model_type != "gpt_oss":
        unusual.append("truncate")
    if unusual and model_type not in TAKE_DIVISORS:
        raise unsupported(f"config.json has YaRN with {unusual[0]} = {rope[unusual[0]]} for a {model_type} model")
    if unusual:
        divisors = constant(_yarn_divisors(rope, sizes, factor))
        return Settings({"rope.scaling.attn_factor": f32(magnitude)}, {"rope_freqs.weight": divisors})

    keys = {
        "rope.scaling.type": string("yarn"),
        "rope.scaling.factor": f32(factor),
        "rope.scaling.original_context_length": u32(original),
        **{f"rope.scaling.yarn_{key}": f32(fixed) for key, fixed in YARN_BETAS.items() if rope.get(key)},
    }
    # llama.cpp always applies the paper's magnitude, and ignores the key yarn_attn_factor.
    if (correction := magnitude / yarn_magnitude(factor)) != 1:
        if model_type.startswith("gemma3"):
            raise unsupported("config.json has a YaRN magnitude of its own for Gemma's full attention alone")
        keys["rope.scaling.attn_factor"] = f32(correction)
    return Settings(keys)


def _yarn_divisors(rope: Config, sizes: Sizes, factor: float) -> np.ndarray:
    """Pairs that turn `beta_fast` times in the original context keep their speed. Slow ones get the whole factor."""
    theta = positive(rope, "rope_theta")
    if theta <= 1:
        raise ConvlibError(f"rope_theta in config.json must be above 1 for YaRN, not {theta}.")
    turns = np.array([positive(rope, key) if rope.get(key) else usual for key, usual in YARN_BETAS.items()])
    first, last = sizes.head_dim / 2 * np.log(original_context(sizes) / (2 * math.pi * turns)) / math.log(theta)
    if rope.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, sizes.head_dim - 1)
    slowed = np.clip((np.arange(sizes.head_dim // 2) - first) / (last - first or 0.001), 0, 1)
    return (1 / (1 - slowed + slowed / factor)).astype(np.float32)


def _llama3(rope: Config, sizes: Sizes) -> Settings:
    factor, original = positive(rope, "factor", 8.0), original_context(sizes)
    low, high = positive(rope, "low_freq_factor", 1.0), positive(rope, "high_freq_factor", 4.0)
    divisors = llama3_divisors(positive(rope, "rope_theta"), sizes.head_dim, factor, original, low, high)
    return Settings(tensors={"rope_freqs.weight": constant(divisors)})


def _longrope(rope: Config, sizes: Sizes) -> Settings:
    original, pairs = original_context(sizes), rotated_dims(sizes) // 2
    stretch = positive(rope, "factor", sizes.context / original)
    magnitude = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(max(original, 2)))
    keys = {
        "rope.scaling.original_context_length": u32(original),
        "rope.scaling.attn_factor": f32(positive(rope, "attention_factor", magnitude)),
    }
    if sizes.config["model_type"] != "phi3":
        keys["rope.scaling.type"] = string("longrope")
    tensors: dict[str, Tensor] = {}
    for reach in ("long", "short"):
        key = f"{reach}_factor"
        factors = [positive({key: factor}, key) for factor in setting(rope, key, list)]
        if len(factors) != pairs:
            raise ConvlibError(f"{key} in config.json must have {pairs} numbers, not {len(factors)}.")
        tensors[f"rope_factors_{reach}.weight"] = constant(np.array(factors, np.float32))
    return Settings(keys, tensors)


SCALINGS: dict[str, Callable[[Config, Sizes], Settings]] = {
    "default": _unscaled,
    # It starts to scale only past max_position_embeddings, which is the context that the file declares.
    "dynamic": _unscaled,
    "linear": _linear,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}
