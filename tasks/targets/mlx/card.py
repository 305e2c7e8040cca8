"""The model card: source, licence and recipe, in the form that the Hub reads."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from convlib.model import Model, Origin
from convlib.tensor.mlx_encoding import MlxEncoding

CARD = "README.md"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---", re.DOTALL)
LICENCE_FILES = ("LICENSE", "LICENCE", "NOTICE", "USAGE_POLICY", "USE_POLICY", "COPYING")


def model_card(model: Model, recipe: Mapping[str, Any], encodings: Mapping[str, MlxEncoding], usage: str) -> bytes:
    header = ["library_name: mlx", "tags: [mlx]", *_inherited(model)]
    if model.origin.on_hub:
        header.append(f"base_model: {json.dumps(model.origin.name)}")
    counts = Counter(f"{e.mode}, {e.bits} bits, groups of {e.group_size}" for e in encodings.values())
    licences = [_code(path) for path in model.files if path.upper().startswith(LICENCE_FILES)]
    lines = [
        *("---", *header, "---", ""),
        f"# {_code(model.origin.name)} for MLX",
        "",
        f"- Source: {_named(model.origin)}",
        *(f"- Merged adapter: {_named(adapter.origin)}" for adapter in model.adapters),
        "- Licence: the source's" + (f", in {', '.join(licences)}" if licences else ""),
        *([f"- Quantized modules ({kind}): {count}" for kind, count in counts.items()] or ["- Not quantized"]),
        *("", "Converted by convlib with this recipe. `conversion.json` holds a digest of every tensor.", ""),
        *(f"    {key} = {json.dumps(value)}" for key, value in recipe.items()),
        *("", "To run it from its folder:", ""),
        f"    {usage.replace('{output}', '.')}",
    ]
    return "\n".join([*lines, ""]).encode()


def _inherited(model: Model) -> list[str]:
    """Entries of the source's card, copied as the YAML that they are, since a parser is slow to import."""
    text = model.files[CARD].read().decode("utf-8-sig", "replace").replace("\r\n", "\n") if CARD in model.files else ""
    front = FRONT_MATTER.match(text)
    entries = re.findall(r"^(\w+):(.*\n(?:[ \t-].*\n)*)", front[1] if front else "", re.MULTILINE)
    return [f"{key}:{value.rstrip()}" for key, value in dict(entries).items() if key in INHERITED]


def _named(origin: Origin) -> str:
    return _code(origin.name) + (f" at revision {_code(origin.revision)}" if origin.revision else "")


def _code(text: str) -> str:
    """A span in which nothing is read as Markdown or HTML."""
    text = " ".join(text.split()).encode(errors="replace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
