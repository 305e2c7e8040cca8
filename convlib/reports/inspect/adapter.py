"""What an adapter's config says, and whether its matrices agree. The base model is not at hand."""

import re
from typing import Any

from convlib.model import Model
from convlib.sources.kinds import ADAPTER_CONFIG

# PEFT's matrices, then mlx-lm's. The second group is the letter.
MATRIX = re.compile(r"(.*\.lora_(?:embedding_)?)([ABab])((?:\.\w+)?\.weight|)")
OTHER = {"A": "B", "B": "A", "a": "b", "b": "a"}


def adapter_facts(adapter: Model) -> dict[str, Any]:
    config = adapter.files[ADAPTER_CONFIG].read_json()
    mlx = config["lora_parameters"] if isinstance(config.get("lora_parameters"), dict) else {}
    facts = {
        "type": config.get("peft_type") or config.get("fine_tune_type"),
        "base": config.get("base_model_name_or_path") or config.get("model"),
        "rank": config.get("r") or mlx.get("rank"),
        "alpha": config.get("lora_alpha"),
        "scale": mlx.get("scale"),
        "options": " ".join(key for key in ("use_rslora", "use_dora", "rank_pattern") if config.get(key)) or None,
        "modules": sum(1 for name in adapter.tensors if (match := MATRIX.fullmatch(name)) and match[2] in "Aa"),
    }
    return {fact: value for fact, value in facts.items() if type(value) in (str, int, float)}


def adapter_problems(adapter: Model) -> list[str]:
    config, stated = adapter.files[ADAPTER_CONFIG].read_json(), adapter_facts(adapter).get("rank")
    # With these, modules have ranks of their own.
    uniform = not any(config.get(key) for key in ("rank_pattern", "target_parameters", "init_r"))
    problems = []
    for name, tensor in adapter.tensors.items():
        if not (match := MATRIX.fullmatch(name)):
            continue
        other = f"{match[1]}{OTHER[match[2]]}{match[3]}"
        if other not in adapter.tensors:
            problems.append(f"{name} has no {other}. Save the adapter again.")
        elif match[2] in "Aa" and len(tensor.shape) == len(adapter.tensors[other].shape) == 2:
            axis = 0 if match[2] == "A" else 1
            rank, other_rank = tensor.shape[axis], adapter.tensors[other].shape[1 - axis]
            if rank != other_rank:
                problems.append(f"{name} has rank {rank}, but {other} has {other_rank}. Save the adapter again.")
            elif uniform and stated not in (None, rank):
                problems.append(
                    f"{name} has rank {rank}, but {ADAPTER_CONFIG} says {stated}, which gives a wrong scale. "
                    "Use the file that came with the weights."
                )
    return problems
