"""The publisher's defaults for sampling, which llama.cpp's programs start from."""

from collections.abc import Mapping
from typing import Any

from convlib.files import SourceFile
from convlib.formats.gguf.values import Metadata, Value, scalar, shortest, string

GENERATION = "generation_config.json"
PREFIX = "general.sampling."
KEYS = {
    "top_p": "f32",
    "min_p": "f32",
    "temp": "f32",
    "top_k": "i32",
    "sequence": "string",
    "xtc_probability": "f32",
    "xtc_threshold": "f32",
    "penalty_last_n": "i32",
    "penalty_repeat": "f32",
    "mirostat": "i32",
    "mirostat_tau": "f32",
    "mirostat_eta": "f32",
}
TRANSFORMERS_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
JSON_TYPES = {"f32": (int, float), "i32": (int,), "string": (str,)}


def sampling_keys(files: Mapping[str, SourceFile]) -> dict[str, Value]:
    config = files[GENERATION].read_json() if GENERATION in files else {}
    keys = {}
    for key, kind in KEYS.items():
        value: Any = config.get(key, config.get(TRANSFORMERS_NAMES.get(key, key)))
        if type(value) in JSON_TYPES[kind]:
            keys[PREFIX + key] = string(value) if kind == "string" else scalar(kind, value)
    return keys


def sampling_settings(metadata: Metadata) -> dict[str, Any]:
    """What generation_config.json would say."""
    settings = {}
    for key, kind in KEYS.items():
        if (value := metadata.get(PREFIX + key)) and value.kind == kind:
            settings[TRANSFORMERS_NAMES.get(key, key)] = shortest(value.decode()) if kind == "f32" else value.decode()
    return settings
