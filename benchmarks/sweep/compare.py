"""One checkpoint through upstream's converter and through convlib."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

from tests.support.models import differing, load_weights

# The second shows each model's cast predicate, and its advice at another group size.
SETTINGS: tuple[dict[str, Any], ...] = ({"bits": 4}, {"bits": 8, "group_size": 32, "dtype": "float16"})
UPSTREAM_KEYS = {"bits": "q_bits", "group_size": "q_group_size", "mode": "q_mode", "preset": "quant_predicate"}


def convert_upstream(loader: str, source: Path, output: Path, **keys: Any) -> None:
    """The real converter, but for the tokenizer and the card, which generated checkpoints lack."""
    package = loader.replace("-", "_")
    converter, utils = (import_module(f"{package}.{module}") for module in ("convert", "utils"))
    arguments = {UPSTREAM_KEYS.get(key, key): value for key, value in keys.items()}
    reader, writer = ("load_tokenizer", utils) if loader == "mlx-lm" else ("load_processor", converter)
    with patch.object(utils, reader, MagicMock()), patch.object(writer, "create_model_card"):
        converter.convert(str(source), str(output), quantize=bool(keys.keys() - {"dtype"}), **arguments)


def load_strictly(loader: str, folder: Path) -> Any:
    return import_module(f"{loader.replace('-', '_')}.utils").load_model(folder, lazy=True)


def differences(ours: Path, theirs: Path) -> list[str]:
    """The tensors that differ in any bit, and `quantization` if the configs' do."""
    first, second = (json.loads((each / "config.json").read_text()).get("quantization") for each in (ours, theirs))
    names = differing(load_weights(ours), load_weights(theirs))
    return names if first == second else [*names, "quantization"]
