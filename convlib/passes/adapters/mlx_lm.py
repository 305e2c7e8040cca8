"""Reading an adapter that mlx-lm trained as Changes. Each tensor goes into one, or is an error."""

from collections.abc import Iterator, Mapping

from convlib.errors import ConvlibError
from convlib.model.config import Config, setting
from convlib.passes.adapters.changes import LowRank
from convlib.passes.adapters.experts import each_expert, item
from convlib.passes.adapters.names import Names
from convlib.passes.adapters.peft import STORED_IN_BY_OUT
from convlib.passes.adapters.peft_config import FILE
from convlib.tensor.base import Tensor
from convlib.tensor.layout import transpose


def mlx_lm_changes(names: Names, config: Config, tensors: Mapping[str, Tensor]) -> Iterator[LowRank]:
    kind = setting(config, "fine_tune_type", str, "lora", FILE)
    if kind not in ("lora", "dora"):
        raise ConvlibError(f"fine_tune_type {kind!r} is not supported, only lora and dora. Use mlx_lm.fuse.")
    scale = setting(setting(config, "lora_parameters", dict, file=FILE), "scale", float, file=FILE)
    roles = ("lora_a", "lora_b", "m") if kind == "dora" else ("lora_a", "lora_b")
    modules = list(dict.fromkeys(key.rpartition(".")[0] for key in tensors))
    expected = {f"{module}.{role}" for module in modules for role in roles}
    if extra := tensors.keys() - expected:
        raise ConvlibError(f"{min(extra)} is no part of a {kind} adapter. Use the {FILE} that was saved with it.")
    if missing := expected - tensors.keys():
        raise ConvlibError(f"{min(missing)} is missing. Save the adapter again.")
    for module in modules:
        a, b = tensors[f"{module}.lora_a"], tensors[f"{module}.lora_b"]
        # A stack of experts has them as PEFT does. A linear layer or an embedding has them transposed.
        left, right = (b, a) if len(a.shape) == 3 else (a, b)
        ranked = len(a.shape) == len(b.shape) in (2, 3) and a.size * b.size
        if not ranked or (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
            raise ConvlibError(f"lora_a and lora_b of {module} cannot be multiplied. Save the adapter again.")
        yield from _module_changes(names, module, left, right, scale, tensors.get(f"{module}.m"))


def _module_changes(
    names: Names, module: str, left: Tensor, right: Tensor, scale: float, magnitude: Tensor | None
) -> Iterator[LowRank]:
    if name := names.find(f"{module}.weight"):
        model = names.model
        in_by_out = model.config.get("model_type") in STORED_IN_BY_OUT and model.metadata.get("format") != "mlx"
        linear = len(left.shape) == 2 and name != names.embedding
        if linear and not in_by_out:
            left, right = transpose(right, (1, 0)), transpose(left, (1, 0))
        axis = int(linear and in_by_out)
        # mlx-lm's tied head is the adapted embedding itself.
        shared = name == names.embedding
        yield LowRank(
            name=name, key=module, shared=shared, left=left, right=right, scale=scale, magnitude=magnitude, axis=axis
        )
        return
    block, _, projection = module.partition(".switch_mlp.")
    weights = each_expert(names, f"{block}.experts", projection)
    if left.shape[:-2] != (len(weights),) or magnitude:
        raise names.unmatched([module])
    for expert, name in enumerate(weights):
        yield LowRank(name=name, key=module, left=item(left, expert), right=item(right, expert), scale=scale)
