"""The model's dimensions, and how they differ from those that kimodo.cpp has compiled in and does not check."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from convlib.model.config import Config, setting, with_classic_rope


@dataclass(frozen=True)
class Geometry:
    model_type: str
    layers: int
    hidden_size: int
    heads: int
    key_value_heads: int
    head_size: int
    norm_epsilon: float
    rope_theta: float
    rope_scaling: str
    activation: str


LLAMA_3_8B = Geometry("llama", 32, 4096, 32, 8, 128, 1e-5, 500000.0, "default", "silu")
BRANCH_RANK = 16
BRANCH_SCALE = 2.0
TOKENIZER = {"tokens": 128000, "merges": 280147, "bos_token_id": 128000}


def read_geometry(config: Config) -> Geometry:
    config = with_classic_rope(config)
    hidden, heads = setting(config, "hidden_size", int), setting(config, "num_attention_heads", int)
    scaling = setting(config, "rope_scaling", dict, {})
    return Geometry(
        setting(config, "model_type", str),
        setting(config, "num_hidden_layers", int),
        hidden,
        heads,
        setting(config, "num_key_value_heads", int, heads),
        setting(config, "head_dim", int, hidden // max(heads, 1)),
        setting(config, "rms_norm_eps", float, 1e-6),
        setting(config, "rope_theta", float, 10000.0),
        str(scaling.get("rope_type", scaling.get("type", "default"))),
        setting(config, "hidden_act", str, "silu"),
    )


def differences(geometry: Geometry, rank: int, tokenizer: Mapping[str, int]) -> list[str]:
    """A warning, if there are any."""
    ours = {**asdict(geometry), "branch_rank": rank, **tokenizer}
    compiled = {**asdict(LLAMA_3_8B), "branch_rank": BRANCH_RANK, **TOKENIZER}
    found = [
        f"{key} {ours[key]} (not {value})".replace("_", " ") for key, value in compiled.items() if ours[key] != value
    ]
    warning = f"Warning: kimodo.cpp is compiled for Llama-3-8B, and must be changed to run this: {', '.join(found)}."
    return [warning] if found else []
