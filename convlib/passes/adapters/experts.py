"""LoRA on stacks of experts, which a checkpoint holds either stacked or as one weight for each expert."""

from collections.abc import Iterator, Mapping

from convlib.errors import ConvlibError
from convlib.model.names import FUSED_EXPERTS, MIXTRAL_NAMES
from convlib.passes.adapters.changes import LowRank
from convlib.passes.adapters.names import Names
from convlib.passes.adapters.peft_config import FILE, PeftConfig
from convlib.tensor.base import Tensor
from convlib.tensor.layout import reshape, slice_axis, transpose

Pair = tuple[Tensor, Tensor]


def each_expert(names: Names, experts: str, projection: str) -> list[str]:
    """The weights of experts 0, 1, ... under the path `experts`, if they are stored apart."""
    spellings = (projection, MIXTRAL_NAMES.get(projection, projection))
    weights: list[str] = []
    while True:
        found = [names.find(f"{experts}.{len(weights)}.{spelling}.weight") for spelling in spellings]
        if not (name := found[0] or found[1]):
            return weights
        weights.append(name)


def item(stack: Tensor, index: int) -> Tensor:
    return reshape(slice_axis(stack, 0, index, index + 1), stack.shape[1:])


def fused_expert_changes(names: Names, config: PeftConfig, pairs: Mapping[str, Pair]) -> Iterator[LowRank]:
    """`pairs` holds A and B of PEFT's `target_parameters`, whose keys give the module but not the parameter."""
    nested: dict[str, list[str]] = {}
    for path in sorted(pairs, key=len, reverse=True):
        nested.setdefault(path.replace(".base_layer", ""), []).append(path)
    targeted = {}
    unmatched = []
    for module, paths in nested.items():
        targeted[module] = [name for name in FUSED_EXPERTS if config.targets_parameter(f"{module}.{name}")]
        if len(targeted[module]) != len(paths):
            unmatched += paths
    if unmatched:
        raise names.unmatched(unmatched)
    for module, paths in nested.items():
        by_parameter = {parameter: pairs[path] for parameter, path in zip(targeted[module], paths, strict=True)}
        yield from _module_changes(names, config, module, by_parameter)


def _module_changes(names: Names, config: PeftConfig, module: str, pairs: Mapping[str, Pair]) -> Iterator[LowRank]:
    stored = {parameter: _stored(names, module, parameter) for parameter in pairs}
    # PEFT's releases differ on which axis is the input. One of the two matrices is not square, and so tells.
    telling = [a.shape[1] == stored[name][1][1] for name, (a, b) in pairs.items() if a.shape[1] != b.shape[0]]
    if not telling and names.model.config.get("model_type") != "gpt_oss":
        raise ConvlibError(f"The experts of {module} are square, so A and B fit either way. Merge it with PEFT.")
    for parameter, (a, b) in pairs.items():
        key = f"{module}.{parameter}"
        (weights, shape), rank = stored[parameter], config.rank(key)
        experts = shape[0]
        if a.shape[0] != experts * rank:
            raise ConvlibError(
                f"{key} has {a.shape[0]} rows in A, not {experts} experts times the rank {rank} in {FILE}. "
                "Use the model that the adapter was trained on."
            )
        flipped, scale = all(telling), config.scale(key)
        # Unsloth saves a grouped B as [out, experts, rank], so that PEFT refuses it.
        grouped = b.shape[1:] == (experts, rank) or config.groups_by_expert(parameter)
        b = reshape(b, (b.shape[0], -1))
        if isinstance(weights, str):
            if grouped:
                left = transpose(reshape(b, (-1, experts, rank)), (1, 0, 2))
            else:
                left = transpose(reshape(b, (-1, rank, experts)), (2, 0, 1))
            right = reshape(a, (experts, rank, -1))
            if flipped:
                left, right = transpose(right, (0, 2, 1)), transpose(left, (0, 2, 1))
            yield LowRank(name=weights, key=key, left=left, right=right, scale=scale)
            continue
        for expert in range(experts):
            start, stop = expert * rank, (expert + 1) * rank
            left = slice_axis(b, 1, start, stop) if grouped else slice_axis(b, 1, expert, None, experts)
            right = slice_axis(a, 0, start, stop)
            if flipped:
                left, right = transpose(right, (1, 0)), transpose(left, (1, 0))
            rows = -(-left.shape[0] // len(weights))
            for place, projection in enumerate(weights):
                part = slice_axis(left, 0, place * rows, (place + 1) * rows)
                yield LowRank(name=projection[expert], key=key, left=part, right=right, scale=scale)


def _stored(names: Names, module: str, parameter: str) -> tuple[str | list[list[str]], tuple[int, ...]]:
    """The stacked tensor's name, or the experts' names for each projection in it; and the stack's shape."""
    if (name := names.find(f"{module}.{parameter}")) and len(names.shape(name)) == 3:
        return name, names.shape(name)
    projections = [each_expert(names, module, projection) for projection in FUSED_EXPERTS[parameter]]
    first = projections[0]
    if not first or len(first) != len(projections[-1]) or len(names.shape(first[0])) != 2:
        raise names.unmatched([f"{module}.{parameter}"])
    rows, columns = names.shape(first[0])
    return projections, (len(first), rows * len(projections), columns)
