"""The architectures that the target writes, by config.json's `model_type`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from convlib.errors import ConvlibError
from convlib.formats.gguf import f32, u32
from convlib.model.config import Config, setting, with_classic_rope
from convlib.model.llama_cpp import GEMMA_PERIOD
from convlib.tasks.targets.gguf import layers
from convlib.tasks.targets.gguf.checkpoint import Scope, Weights
from convlib.tasks.targets.gguf.rope import ORIGINAL, original_context, rope_kind, rotated_dims
from convlib.tasks.targets.gguf.settings import (
    SLIDING,
    Settings,
    Sizes,
    count,
    positive,
    read_sizes,
    unsupported,
    within_window,
)
from convlib.tensor.base import Tensor

ANY_ROPE = ("dynamic", "linear", "yarn")
SILU = {"hidden_act": "silu"}
QWEN_FULL_LAYERS = 28


@dataclass(frozen=True)
class Architecture:
    name: str
    """llama.cpp's."""
    layer: Callable[[Scope, Sizes], Weights]
    settings: Callable[[Sizes], Settings]
    """The keys that it has beyond the common ones."""
    defaults: Config
    """What transformers assumes where config.json is silent. A wrong size shows in the tensors' shapes."""
    fixed: Config = field(default_factory=SILU.copy)
    """Settings for which llama.cpp has no key, with the value that it assumes."""
    ropes: tuple[str, ...] = ANY_ROPE
    has_experts: bool = False
    final_norm: Callable[[Tensor], Tensor] = lambda weight: weight
    needs_head: bool = False
    """llama.cpp will not use the embedding in its place."""


def _context_within_window(sizes: Sizes) -> Settings:
    return within_window(sizes.config, sizes.context)


def _llama(sizes: Sizes) -> Settings:
    return Settings({"rope.dimension_count": u32(sizes.head_dim)})


def _mistral(sizes: Sizes) -> Settings:
    return _llama(sizes) | _context_within_window(sizes)


def _qwen(sizes: Sizes) -> Settings:
    full_layers = setting(sizes.config, "max_window_layers", int, QWEN_FULL_LAYERS)
    slides = sizes.config.get("layer_types") or full_layers < sizes.layers
    return _context_within_window(sizes) if slides and sizes.config.get("use_sliding_window") else Settings()


def _qwen2(sizes: Sizes) -> Settings:
    _check_heads_fill_width(sizes)
    return _qwen(sizes)


def _qwen3_moe(sizes: Sizes) -> Settings:
    own = Settings({"expert_feed_forward_length": u32(count(sizes.config, "moe_intermediate_size"))})
    return own | _context_within_window(sizes) if sizes.config.get("use_sliding_window") else own


def _phi3(sizes: Sizes) -> Settings:
    _check_heads_fill_width(sizes)
    keys = {
        "rope.dimension_count": u32(rotated_dims(sizes)),
        "rope.scaling.original_context_length": u32(original_context(sizes)),
        "attention.sliding_window": u32(setting(sizes.config, "sliding_window", int, 0)),
    }
    return Settings(keys) | _context_within_window(sizes)


def _gemma3(sizes: Sizes) -> Settings:
    config, period = sizes.config, _period(sizes, GEMMA_PERIOD)
    local = setting(setting(config, "rope_parameters", dict, {}), SLIDING, dict, {})
    if period > 1 and (kind := rope_kind(local)) != "default":
        raise unsupported(f"config.json has the rope type {kind!r} in Gemma's sliding layers")
    keys = {"rope.freq_base_swa": f32(positive(config, "rope_local_base_freq"))}
    if period > 1:
        keys["attention.sliding_window"] = u32(count(config, "sliding_window"))
    if period not in (1, GEMMA_PERIOD):
        keys["attention.sliding_window_pattern"] = u32(period)
    # transformers caps the logits of the text-only class alone.
    if config.get("final_logit_softcapping") and config["model_type"] == "gemma3_text":
        keys["final_logit_softcapping"] = f32(positive(config, "final_logit_softcapping"))
    return Settings(keys)


def _gpt_oss(sizes: Sizes) -> Settings:
    keys = {
        "attention.sliding_window": u32(count(sizes.config, "sliding_window")),
        "expert_feed_forward_length": u32(sizes.inner),
    }
    if _period(sizes, usual=2) != 2:
        raise unsupported("The layer_types in config.json do not alternate")
    return Settings(keys)


def _check_heads_fill_width(sizes: Sizes) -> None:
    if sizes.queries != sizes.hidden:
        raise unsupported("config.json has a head_dim other than hidden_size / num_attention_heads")


def _period(sizes: Sizes, usual: int) -> int:
    """Every so many layers, the last one attends to everything and the others to a window."""
    period, numbers = count(sizes.config, "sliding_window_pattern", usual), range(1, sizes.layers + 1)
    stated = [kind == "full_attention" for kind in setting(sizes.config, "layer_types", list, [])]
    full = stated or [number % period == 0 for number in numbers]
    if not any(full):
        raise ConvlibError(
            "No layer of this model has full attention, and llama.cpp aborts on that. Choose another target."
        )
    period = full.index(True) + 1
    if full != [number % period == 0 for number in numbers]:
        raise unsupported(f"The layer_types in config.json are not one repeating pattern over {sizes.layers} layers")
    return period


LLAMA_ROPES = (*ANY_ROPE, "llama3", "longrope")
LLAMA = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
MISTRAL = LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
MIXTRAL = MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}
QWEN = LLAMA | {"max_position_embeddings": 32768, "sliding_window": 4096}
QWEN3_FIXED = SILU | {"attention_bias": False}
GEMMA3 = Architecture(
    "gemma3",
    layers.gemma3,
    _gemma3,
    defaults={
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    fixed={
        "hidden_activation": "gelu_pytorch_tanh",
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    final_norm=layers.gemma_norm,
)
ARCHITECTURES = {
    "llama": Architecture("llama", layers.llama, _llama, LLAMA, ropes=LLAMA_ROPES),
    "mistral": Architecture("llama", layers.llama, _mistral, MISTRAL, ropes=LLAMA_ROPES),
    "mixtral": Architecture(
        "llama",
        layers.mixtral,
        _mistral,
        defaults=MIXTRAL | {"num_experts": 8, "num_experts_per_tok": 2},
        ropes=LLAMA_ROPES,
        has_experts=True,
    ),
    "qwen2": Architecture("qwen2", layers.qwen2, _qwen2, QWEN),
    "qwen3": Architecture("qwen3", layers.qwen3, _qwen, QWEN | {"head_dim": 128}, fixed=QWEN3_FIXED),
    "qwen3_moe": Architecture(
        "qwen3moe",
        layers.qwen3_moe,
        _qwen3_moe,
        defaults=QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
        fixed=QWEN3_FIXED | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        has_experts=True,
    ),
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "phi3": Architecture(
        "phi3",
        layers.phi3,
        _phi3,
        defaults=LLAMA | {"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5},
        ropes=("longrope",),
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        layers.gpt_oss,
        _gpt_oss,
        defaults={
            "num_key_value_heads": 8,
            "head_dim": 64,
            "num_experts_per_tok": 4,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 131072,
            "sliding_window": 128,
            "rope_theta": 150000.0,
            "rope_parameters": {"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096},
        },
        fixed={"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "attention_bias": True},
        has_experts=True,
        needs_head=True,
    ),
}


def read_architecture(config: Config) -> tuple[Architecture, Sizes]:
    """The config's model_type must be one of ARCHITECTURES."""
    model_type = setting(config, "model_type", str)
    architecture = ARCHITECTURES[model_type]
    own = setting(config, "text_config", dict, {}) if model_type == "gemma3" else config
    config = with_classic_rope({**architecture.defaults, **own, "model_type": model_type})
    for key, assumed in {"is_causal": True, **architecture.fixed}.items():
        if config.get(key) not in (None, assumed):
            raise unsupported(f"This {model_type} model has {key} = {config[key]!r:.60}")
    return architecture, read_sizes(config, architecture.has_experts)
