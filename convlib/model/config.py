"""Reading a model's settings as transformers does, and spelling them so that other loaders read the same.

No function changes the config that it is given.
"""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.tensor.dtypes import LONG_NAMES

Config = Mapping[str, Any]
T = TypeVar("T")

TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
DTYPE_KEYS = ("dtype", "torch_dtype")
TIED = "tie_word_embeddings"
# Their rope differs by kind of layer, and transformers reads their `rope_scaling` as that of full attention alone.
SCALED_IN_FULL_ATTENTION = ("gemma3", "olmo3")
KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    dict: "an object",
    list: "a list",
}


def setting(config: Config, key: str, kind: type[T], default: T | None = None, file: str = "config.json") -> T:
    """A value of the given JSON type. Null counts as absent, which is an error if there is no default."""
    value = config.get(key)
    if value is None:
        if default is None:
            raise ConvlibError(f"{file} has no {key}. Add it, or use the file that came with the weights.")
        return default
    # Python reads NaN, Infinity and integers of any length as JSON.
    if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return cast(T, float(value))
    if kind is float or type(value) is not kind:
        raise ConvlibError(f"{key} in {file} must be {KIND_NAMES[kind]}, not {value!r:.60}.")
    return value


def text_config(config: Config) -> dict[str, Any]:
    """The language model's settings, which a multimodal config nests."""
    return {**config, **next((config[key] for key in TEXT_CONFIGS if isinstance(config.get(key), dict)), {})}


def with_text_setting(config: Config, key: str, value: Any) -> dict[str, Any]:
    """Set a key of the language model, at the top level and in its nested config."""
    nested = {name: {**config[name], key: value} for name in TEXT_CONFIGS if isinstance(config.get(name), dict)}
    return {**config, key: value, **nested}


def with_classic_rope(config: Config) -> dict[str, Any]:
    """Say `rope_parameters` also as `rope_theta` and `rope_scaling`, in nested configs too."""
    result = {key: with_classic_rope(value) if _is_config(key, value) else value for key, value in config.items()}
    parameters = setting(config, "rope_parameters", dict, {})
    if any(isinstance(value, dict) for value in parameters.values()):
        if not str(config.get("model_type")).startswith(SCALED_IN_FULL_ATTENTION):
            return result
        sliding = setting(parameters, "sliding_attention", dict, {})
        if "rope_theta" in sliding and config["model_type"].startswith("gemma3"):
            result["rope_local_base_freq"] = sliding["rope_theta"]
        parameters = setting(parameters, "full_attention", dict, {})
    shared = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if parameters.get(key)}
    scaling = {key: value for key, value in parameters.items() if key not in shared}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    # As in transformers, a `rope_scaling` that was added by hand wins.
    if (kind != "default" or scaling.keys() - {"rope_type", "type"}) and not config.get("rope_scaling"):
        result["rope_scaling"] = {"type": kind, "rope_type": kind, **scaling}
    return result | shared


def with_dtype(config: Config, dtype: str) -> dict[str, Any]:
    """Record a type such as BF16 under each spelling that the config and its nested configs use."""

    def updated(level: Config) -> dict[str, Any]:
        nested = {key: updated(value) for key, value in level.items() if _is_config(key, value)}
        return {**level, **nested, **{key: LONG_NAMES[dtype] for key in DTYPE_KEYS if key in level}}

    return updated(config if config.keys() & DTYPE_KEYS else {**config, "torch_dtype": None})


def _is_config(key: str, value: Any) -> bool:
    return key.endswith("_config") and key != "quantization_config" and isinstance(value, dict)


def chat_templates(files: Mapping[str, SourceFile]) -> dict[str, str]:
    """Each template by name, `default` among them. As in transformers, `.jinja` files win over the JSON ones."""
    paths = {"default": "chat_template.jinja"} if "chat_template.jinja" in files else {}
    for path in files:
        if path.startswith("additional_chat_templates/") and path.endswith(".jinja"):
            paths[path.partition("/")[2].removesuffix(".jinja")] = path
    if paths:
        return {name: files[path].read_text().replace("\r\n", "\n") for name, path in paths.items()}
    for path in ("tokenizer_config.json", "chat_template.json"):
        if path in files and (entry := files[path].read_json().get("chat_template")):
            return _named_templates(entry, path)
    return {}


def _named_templates(entry: Any, path: str) -> dict[str, str]:
    if isinstance(entry, str):
        return {"default": entry}
    if isinstance(entry, list) and all(isinstance(item, dict) for item in entry):
        return {setting(item, "name", str, file=path): setting(item, "template", str, file=path) for item in entry}
    if isinstance(entry, dict):
        return {name: setting(entry, name, str, file=path) for name in entry}
    raise ConvlibError(f"chat_template in {path} must be text, or a list of names and templates.")
