"""The settings that every architecture has, read from config.json and written as llama.cpp's keys."""

import math
from dataclasses import dataclass, field

from convlib.errors import ConvlibError
from convlib.formats.gguf import Value, f32, u32
from convlib.model.config import Config, setting
from convlib.model.layout import Widths
from convlib.tensor.base import Tensor

SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Sizes(Widths):
    config: Config
    """The language model's settings, with transformers' defaults filled in and rope in its classic spelling."""
    layers: int
    context: int
    experts: int
    """0 for a dense model."""


@dataclass(frozen=True)
class Settings:
    """What some part of the config becomes."""

    keys: dict[str, Value] = field(default_factory=dict)
    """Without the architecture's name in front."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(self.keys | other.keys, self.tensors | other.tensors, self.notes + other.notes)


def within_window(config: Config, context: int) -> Settings:
    """Where llama.cpp ignores a sliding window, the file declares the context that fits into it."""
    window = setting(config, "sliding_window", int, 0)
    kinds = setting(config, "layer_types", list, [SLIDING])
    if not 0 < window < context or SLIDING not in kinds:
        return Settings()
    note = f"The file declares a context of {window:,} tokens, since llama.cpp lacks this model's sliding window."
    return Settings({"context_length": u32(window)}, notes=(note,))


def count(config: Config, key: str, default: int | None = None) -> int:
    value = setting(config, key, int, default)
    if not 0 < value < 1 << 31:
        raise ConvlibError(f"{key} in config.json must be a positive 32-bit number, not {value!r:.60}.")
    return value


def positive(config: Config, key: str, default: float | None = None) -> float:
    value = setting(config, key, float, default)
    if not 0 < value < math.inf:
        raise ConvlibError(f"{key} in config.json must be a positive number, not {value}.")
    return value


def read_sizes(config: Config, has_experts: bool) -> Sizes:
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    experts = "num_experts" if config.get("num_local_experts") is None else "num_local_experts"
    sizes = Sizes(
        config=config,
        layers=count(config, "num_hidden_layers"),
        hidden=hidden,
        inner=count(config, "intermediate_size"),
        heads=heads,
        kv_heads=count(config, "num_key_value_heads", heads),
        head_dim=count(config, "head_dim", hidden // heads),
        context=count(config, "max_position_embeddings"),
        experts=count(config, experts) if has_experts else 0,
    )
    if heads % sizes.kv_heads or sizes.head_dim % 2:
        raise ConvlibError(
            f"config.json has {heads} heads of width {sizes.head_dim} and {sizes.kv_heads} key-value heads. "
            "The width must be even, and the first count a multiple of the second."
        )
    return sizes


def common_settings(sizes: Sizes) -> Settings:
    counts = {
        "block_count": sizes.layers,
        "context_length": sizes.context,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.inner,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_dim,
        "attention.value_length": sizes.head_dim,
    }
    if sizes.experts:
        used = count(sizes.config, "num_experts_per_tok")
        if used > sizes.experts:
            raise ConvlibError(f"num_experts_per_tok in config.json is {used}, of only {sizes.experts} experts.")
        counts |= {"expert_count": sizes.experts, "expert_used_count": used}
    keys = {key: u32(value) for key, value in counts.items()}
    return Settings(keys | {"attention.layer_norm_rms_epsilon": f32(positive(sizes.config, "rms_norm_eps"))})


def unsupported(what: str) -> ConvlibError:
    return ConvlibError(f"{what}, which llama.cpp would not compute as transformers does. Choose another target.")
