"""A tiny float32 model in transformers, with weights at which every setting shows in the logits."""

import json
import math
import zlib
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.initialization import no_init_weights

from benchmarks.sweep.checkpoints import auto_class, check_size
from benchmarks.sweep.moves import PROMPT_LENGTH, Config, Move
from benchmarks.sweep.sizes import overlaid, shrunk
from benchmarks.sweep.tweaks import TO_RUN, TWEAKS

# The low ids are special, and the high ones are left for images.
PROMPT = np.random.default_rng(0).integers(8, 300, (1, PROMPT_LENGTH))
CENTRED_ON_ZERO = ("bias", "A_log", "sinks")


def tiny_config(architecture: str, changes: Config | None = None) -> Config:
    """transformers' defaults with small sizes, as it saves them."""
    defaults = shrunk(AutoConfig.for_model(architecture).to_dict())
    config = overlaid(overlaid(defaults, TWEAKS.get(architecture, {})), TO_RUN.get(architecture, {}))
    text = config.get("text_config") or config
    if "kv_lora_rank" in text:
        text["num_key_value_heads"] = text["num_attention_heads"]
    return _as_saved(overlaid(config, changes or {}))


class Reference:
    """Any exception from here means that transformers has no such model."""

    def __init__(self, base: Config, *moves: Move) -> None:
        config = base
        for move in moves:
            config = overlaid(config, move.changes)
        config = _as_saved(config)
        for move in moves:
            config = overlaid(config, move.edits)
        self.model = _model(config)
        self.config = config | {"architectures": [type(self.model).__name__], "dtype": "float32"}

    def logits(self, tokens: np.ndarray = PROMPT, **others: np.ndarray) -> np.ndarray:
        """[position, token]"""
        inputs = {name: torch.tensor(array) for name, array in others.items()}
        with torch.no_grad():
            return self.model(input_ids=torch.tensor(tokens), use_cache=False, **inputs).logits[0].numpy()

    def shapes(self) -> tuple[Any, ...]:
        """References that agree in this save the same weights."""
        parameters = tuple(name for name, _ in self.model.named_parameters())
        return parameters, tuple((name, tuple(tensor.shape)) for name, tensor in self.model.state_dict().items())

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of the difference, as a share of that of the expected logits."""
    share = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    return share if math.isfinite(share) else math.inf


def _read(config: Config) -> Any:
    config_class = CONFIG_MAPPING[config["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(deepcopy(config)))


def _as_saved(config: Config) -> Config:
    return json.loads(_read(config).to_json_string())


def _model(config: Config) -> Any:
    settings = _read(config)
    # Eager attention is the one that has every feature, such as softcapping.
    with no_init_weights():
        model = auto_class(settings).from_config(settings, dtype=torch.float32, attn_implementation="eager")
    check_size(model.num_parameters())
    model.tie_weights()
    model.can_generate = lambda: False
    embedding = model.get_input_embeddings().weight
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name in parameters or name.endswith(("bias", "layer_scalar")):
                tensor.copy_(_weight(name, tuple(tensor.shape)))
        # A norm's epsilon shows only beside values as small as its root.
        embedding[::2] *= 0.02
    return model.eval()


@cache
def _weight(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """The same for every config that has this tensor, so that a move changes nothing else."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) < 2:
        return values / 5 if name.endswith(CENTRED_ON_ZERO) else 1 + values / 5
    inputs = shape[-1] if len(shape) < 4 else math.prod(shape[1:])
    return values / math.sqrt(inputs)
