"""Reading a PEFT adapter's tensors as Changes. Each tensor goes into one, or is an error."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from convlib.errors import ConvlibError
from convlib.model.config import Config
from convlib.model.names import FUSED_EXPERTS
from convlib.passes.adapters.changes import Change, LowRank, NewRows, Replacement
from convlib.passes.adapters.experts import fused_expert_changes
from convlib.passes.adapters.names import Names
from convlib.passes.adapters.peft_config import FILE, PeftConfig
from convlib.tensor.base import Shape, Tensor
from convlib.tensor.layout import reshape, transpose
from convlib.tensor.stored import constant

# A state dict that was saved without PEFT's help still has the adapter's name in its keys.
LORA_KEY = re.compile(
    r"(?P<module>.+)\.(?P<role>lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
TOKENS_KEY = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
WRAPPING = re.compile(r"\.(base_layer|token_adapter|original_module|modules_to_save(\.default)?)(?=\.)")
# Their linear layers store [in, out]. PEFT corrects fan_in_fan_out for each module, and saves the last value.
STORED_IN_BY_OUT = ("gpt2", "openai-gpt")


@dataclass(frozen=True)
class Module:
    """The LoRA tensors of one module. For an embedding, `a` is [rank, vocabulary]."""

    path: str
    a: Tensor
    b: Tensor
    saved_shape_of_b: Shape
    embedding: bool
    magnitude: Tensor | None
    bias: Tensor | None


def peft_changes(names: Names, settings: Config, tensors: Mapping[str, Tensor]) -> list[Change]:
    """In the order in which they apply."""
    roles: dict[str, dict[str, Tensor]] = {}
    others = {}
    for full_key, tensor in tensors.items():
        key = full_key.removeprefix("base_model.model.")
        if match := LORA_KEY.fullmatch(key):
            held = roles.setdefault(match["module"], {})
            if held.setdefault(match["role"] + (match["bias"] or ""), tensor) is not tensor:
                raise ConvlibError(f"{key} is there under two spellings. Save the adapter again.")
        else:
            others[key] = tensor
    config = PeftConfig.read(settings, _pattern_subjects(roles))
    if not roles:
        raise ConvlibError("It holds no lora_A or lora_B tensor. Name the folder that holds adapter_model.safetensors.")
    modules = [_module(path, held, config) for path, held in roles.items()]
    changes = [*_whole_tensors(names, config, others), *_low_ranks(names, config, modules)]
    return _kept_tied(names, changes) if names.tied and config.flag("ensure_weight_tying") else changes


def _pattern_subjects(modules: Iterable[str]) -> list[str]:
    """A pattern is matched with a module's path or, under `target_parameters`, with that of its parameter."""
    endings = ("", ".weight", *(f".{parameter}" for parameter in FUSED_EXPERTS))
    return [module.replace(".base_layer", "") + ending for module in modules for ending in endings]


def _module(path: str, held: Mapping[str, Tensor], config: PeftConfig) -> Module:
    embedding = "lora_embedding_A" in held
    pair = ("lora_embedding_A", "lora_embedding_B") if embedding else ("lora_A", "lora_B")
    needed = {*pair, *(["lora_magnitude_vector"] if config.flag("use_dora") else [])}
    if missing := needed - held.keys():
        raise ConvlibError(f"{path} has no {min(missing)}. Save the adapter again.")
    if extra := held.keys() - needed - {"lora_B.bias"}:
        raise ConvlibError(f"{path} has a {min(extra)}, which {FILE} does not call for. Use the one saved with it.")
    a, b = (held[role] for role in pair)
    if len(a.shape) < 2 or len(b.shape) < 2 or not a.size * b.size or b.size != b.shape[0] * a.shape[0]:
        raise ConvlibError(
            f"A and B of {path} have the shapes {list(a.shape)} and {list(b.shape)}, which cannot be multiplied. "
            "Save the adapter again, with its shards gathered if it was trained on several devices."
        )
    saved_shape = b.shape
    a, b = (reshape(factor, (factor.shape[0], -1)) for factor in (a, b))
    return Module(path, a, b, saved_shape, embedding, held.get("lora_magnitude_vector"), held.get("lora_B.bias"))


def _whole_tensors(names: Names, config: PeftConfig, tensors: Mapping[str, Tensor]) -> list[Change]:
    """Saved modules, biases, resized embeddings and trained tokens."""
    changes: list[Change] = []
    unmatched = []
    for key, tensor in tensors.items():
        tokens = TOKENS_KEY.fullmatch(key)
        path = f"{tokens[1]}.weight" if tokens else WRAPPING.sub("", key)
        module = path.rpartition(".")[0]
        if not (name := names.find(path)):
            unmatched.append(key)
        elif tokens:
            indices = config.token_indices(module, tensor.shape[0] if tensor.shape else 0)
            changes.append(NewRows(name=name, key=key, shared=True, rows=tensor, indices=indices))
        else:
            # A saved module is a copy, which no longer shares a tied weight. Anything else is loaded into the base.
            copy = ".modules_to_save." in key or (path == key and config.saves_a_copy(module))
            resizes = name in (names.embedding, names.head) or name.removesuffix("bias") + "weight" == names.head
            changes.append(Replacement(name=name, key=key, shared=not copy, value=tensor, resizes=resizes))
    if unmatched:
        raise names.unmatched(unmatched)
    return sorted(changes, key=lambda change: (isinstance(change, NewRows), not change.shared, change.key))


def _low_ranks(names: Names, config: PeftConfig, modules: list[Module]) -> Iterator[Change]:
    found = {module.path: names.find(f"{module.path}.weight") for module in modules}
    placed = [(module, name) for module in modules if (name := found[module.path])]
    stacks = [module for module in modules if not found[module.path]]
    fused = {module.path: (module.a, reshape(module.b, module.saved_shape_of_b)) for module in stacks}
    yield from fused_expert_changes(names, config, fused)
    in_by_out = _stored_in_by_out(names, config, placed)
    for module, name in placed:
        parameter = f"{module.path}.weight"
        path = parameter if config.targets_parameter(parameter) else module.path
        if module.a.shape[0] != config.rank(path):
            raise ConvlibError(
                f"{path} has rank {module.a.shape[0]}, but {FILE} says {config.rank(path)}. Use the one saved with it."
            )
        scale = config.scale(path)
        flipped = module.embedding or (in_by_out and _could_be_flipped(names, module, name))
        left, right = (transpose(module.a, (1, 0)), transpose(module.b, (1, 0))) if flipped else (module.b, module.a)
        yield LowRank(
            name=name, key=path, left=left, right=right, scale=scale, magnitude=module.magnitude, axis=int(flipped)
        )
        if module.bias is not None:
            key = f"{path}.lora_B.bias"
            if not (bias := names.find(f"{module.path}.bias")):
                raise ConvlibError(f"{key} cannot be merged, since the layer has no bias. Train without lora_bias.")
            one = constant(np.ones((1, 1), np.float32))
            yield LowRank(name=bias, key=key, left=reshape(module.bias, (-1, 1)), right=one, scale=scale)


def _could_be_flipped(names: Names, module: Module, name: str) -> bool:
    return name != names.head and names.shape(name) == (module.a.shape[1], module.b.shape[0])


def _stored_in_by_out(names: Names, config: PeftConfig, placed: list[tuple[Module, str]]) -> bool:
    """Whether the layers are as in GPT-2. The shapes that are not square know better than the option does."""
    if not config.flag("fan_in_fan_out") and names.model.config.get("model_type") not in STORED_IN_BY_OUT:
        return False
    layers = [(module, name) for module, name in placed if not module.embedding and name != names.head]
    telling = [_could_be_flipped(names, *layer) for layer in layers if layer[0].a.shape[1] != layer[0].b.shape[0]]
    return any(telling) or not telling


def _kept_tied(names: Names, changes: list[Change]) -> list[Change]:
    """With ensure_weight_tying, the head's tensors are the embedding's, saved a second time."""
    own = [change for change in changes if change.name == names.embedding and not change.shared]
    if not own or any(isinstance(change, LowRank) and change.magnitude for change in own):
        return changes
    kinds = {type(change) for change in own}
    kept = (change for change in changes if change.name != names.head or type(change) not in kinds)
    return [replace(change, shared=True) if change.name == names.embedding else change for change in kept]
