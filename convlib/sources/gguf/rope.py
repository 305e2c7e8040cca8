"""Rotary embeddings, from llama.cpp's keys and tables to transformers' `rope_scaling`."""

import math
from typing import Any

import numpy as np

from convlib.cache import remembered
from convlib.formats.gguf.values import shortest
from convlib.model.llama_cpp import llama3_divisors, yarn_magnitude
from convlib.sources.gguf.unread import Unread
from convlib.tensor.cast import cast

Scaling = dict[str, Any]

ORIGINAL = "original_max_position_embeddings"
ATTENTION_FACTOR = "rope.scaling.attn_factor"
DIVISORS = "rope_freqs.weight"
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"
# llama.cpp's converter writes these, and llama.cpp reads none of them.
IDLE_KEYS = ("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor")
GPT_OSS_CONTEXT = 4096


def rope_config(source: Unread, dims: int, context: int) -> dict[str, Any]:
    """`dims` is how many values of a head are rotated."""
    for key in IDLE_KEYS:
        source.keys.pop(key, None)
    theta = source.real("rope.freq_base", 1e4)
    original = source.count("rope.scaling.original_context_length", context)
    scaling = _by_keys(source, original) or _by_tables(source, theta, dims, context, original)
    source.assume(ATTENTION_FACTOR, 1.0)
    config: dict[str, Any] = {"rope_theta": theta}
    if source.architecture == "phi3":
        config[ORIGINAL] = original
    if scaling:
        config["rope_scaling"] = {"type": scaling["rope_type"], **scaling}
    elif source.architecture == "gpt-oss":
        # transformers would take silence for OpenAI's YaRN.
        config["rope_scaling"] = {"rope_type": "default"}
    return config


def _by_keys(source: Unread, original: int) -> Scaling | None:
    kind = source.keys.pop("rope.scaling.type", "linear")
    factor = source.real("rope.scaling.factor", source.real("rope.scale_linear", 1.0))
    if kind == "none" or (factor == 1 and kind in ("linear", "longrope")):
        return None
    if kind not in ("linear", "yarn") or source.architecture == "phi3":
        raise source.refusal(f"has the rope scaling {kind!r:.40}, by a factor of {factor:g}")
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    scaling = {"rope_type": "yarn", "factor": factor, ORIGINAL: original}
    for beta in ("beta_fast", "beta_slow"):
        if value := source.real(f"rope.scaling.yarn_{beta}", 0.0):
            scaling[beta] = value
    if (correction := source.real(ATTENTION_FACTOR, 1.0)) != 1:
        scaling["attention_factor"] = shortest(correction * yarn_magnitude(factor))
    if source.architecture == "gpt-oss" and original == GPT_OSS_CONTEXT:
        # GGUF has no key for it, and all of OpenAI's models say so.
        scaling["truncate"] = False
    return scaling


def _by_tables(source: Unread, theta: float, dims: int, context: int, original: int) -> Scaling | None:
    if source.architecture in ("llama", "phi3") and LONG_FACTORS in source.tensors:
        long, short = (_table(source, name, dims) for name in (LONG_FACTORS, SHORT_FACTORS))
        return _longrope(source, long, short, context, original)
    if source.architecture != "llama" or DIVISORS not in source.tensors:
        return None
    divisors = _table(source, DIVISORS, dims)
    source.assume(ATTENTION_FACTOR, 1.0)
    if ATTENTION_FACTOR not in source.keys and (scaling := _llama3(divisors, theta)):
        return scaling
    # Any other divisors are those of a LongRoPE whose two tables are the same.
    return _longrope(source, divisors, divisors, context, context)


def _llama3(divisors: np.ndarray, theta: float) -> Scaling | None:
    """Llama 3's settings, if they give these divisors. Only the divisors are stored."""
    factor, low, high = shortest(divisors.max()), 1.0, 4.0
    for original in (8192, *(1 << power for power in range(4, 21))):
        if np.allclose(llama3_divisors(theta, 2 * len(divisors), factor, original, low, high), divisors, atol=0):
            bounds = {"low_freq_factor": low, "high_freq_factor": high}
            return {"rope_type": "llama3", "factor": factor, **bounds, ORIGINAL: original}
    return None


def _longrope(source: Unread, long: np.ndarray, short: np.ndarray, context: int, original: int) -> Scaling:
    factors = {"long_factor": list(map(shortest, long)), "short_factor": list(map(shortest, short))}
    stretch = max(context / original, 1.0)
    scaling = {"rope_type": "longrope", **factors, "factor": stretch, ORIGINAL: original}
    implied = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    if not math.isclose(stated := source.real(ATTENTION_FACTOR, 1.0), implied, rel_tol=1e-6):
        scaling["attention_factor"] = stated
    return scaling


def _table(source: Unread, name: str, dims: int) -> np.ndarray:
    """These few numbers are settings. They are cached as the header is, since the file may be out of reach."""
    stored: Any = source.tensor(name, (dims // 2,)).data

    def read() -> bytes:
        return cast(stored, "F32").numpy().tobytes()

    table = np.frombuffer(remembered("gguf-table", stored.place, read) if stored.place else read(), np.float32)
    if table.size != dims // 2 or not np.all(np.isfinite(table) & (table > 0)):
        raise source.refusal(f"has a {name} that is not made of positive numbers")
    return table
