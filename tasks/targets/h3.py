"""The `h3` target: MiniMax H3's transformer, for WeightStore and Linear.

Linear regroups a plain QKV as it loads it, and takes a quantized one as it is. So a quantized QKV is stored grouped,
as [qkv, head, dim], and a plain one interleaved, as [head, qkv, dim]. No shape tells the two apart, so config.json
lists the grouped ones.
"""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta

from convlib.artifact import Plan, json_artifact
from convlib.errors import ConvlibError
from convlib.formats.shards import INDEX, sharded
from convlib.model import Model
from convlib.model.config import setting, with_dtype
from convlib.passes.quantize.mlx import QuantizingOptions, quantize, variants_by_bits
from convlib.tasks.side_files import side_files
from convlib.tasks.target import Target
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast_floats
from convlib.tensor.dtypes import SHORT_NAMES
from convlib.tensor.layout import swap_row_groups

QKV = "attn.qkv_proj"
GROUPED = "grouped_qkv"
HALVES = ("BF16", "F16")


class H3Options(QuantizingOptions, frozen=True, kw_only=True):
    qkv_layout: Annotated[
        Literal["interleaved", "grouped"] | None,
        Meta(description="the source's QKV rows: interleaved as MiniMax stores them (default), or grouped as ComfyUI"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in (None, "affine"):
            raise ConvlibError(f"H3's loaders read affine weights only, not {self.mode}. Set bits alone.")
        if self.imatrix:
            raise ConvlibError("An imatrix describes a language model, not H3. Use fit = search.")
        for rule in self.rules:
            if [word.lower() for word in rule.words] != ["keep"]:
                raise ConvlibError(f"H3's loaders read one setting for all weights, so the rule {rule} can only keep.")


class H3(Target):
    options = H3Options

    def variants(self, options: H3Options) -> Mapping[str, H3Options]:
        return variants_by_bits(options)

    def plan(self, model: Model, options: H3Options) -> Plan:
        heads, size = _heads(model)
        fused = [name.removesuffix(".weight") for name in model.tensors if name.endswith(f"{QKV}.weight")]
        layout, already = _source_layout(model, options, fused)
        halves = {name: tensor for name, tensor in model.tensors.items() if tensor.dtype in HALVES}
        if not halves and (options.quantizes or options.dtype not in (None, "float32")):
            raise ConvlibError(
                f"{model.origin.name} has no BF16 or F16 tensor, and H3's F32 ones are never quantized or cast. "
                "Use the original weights."
            )
        tensors, config = dict(model.tensors), dict(model.config)
        if options.dtype:
            tensors |= cast_floats(halves, SHORT_NAMES[options.dtype])
            config = with_dtype(config, SHORT_NAMES[options.dtype])
        linears = [name.removesuffix(".weight") for name, tensor in halves.items() if _is_matrix(name, tensor)]

        def moved(modules: list[str], groups: tuple[int, int]) -> dict[str, Tensor]:
            names = (name for module in modules for name in (f"{module}.weight", f"{module}.bias") if name in tensors)
            return {name: swap_row_groups(tensors[name], (*groups, size), (1, 0, 2)) for name in names}

        # Which weights are quantized does not depend on the order of their rows.
        modules = dict.fromkeys(linears, True)
        chosen = quantize(model, tensors, modules, options).encodings
        tensors |= moved([module for module in fused if module in chosen and module not in already], (heads, 3))
        tensors |= moved([module for module in fused if module not in chosen and module in already], (3, heads))
        result = quantize(model, tensors, modules, options)

        grouped = [module for module in fused if module in chosen]
        artifacts = [*sharded(result.tensors, options.shard_size, {"format": "mlx"}), *side_files(model)]
        if result.config:
            artifacts.append(json_artifact("quantization.json", result.config["quantization"], last=True))
        artifacts.append(json_artifact("config.json", config | result.config | {GROUPED: grouped}, last=True))
        notes = list(result.notes)
        if options.qkv_layout and layout == "recorded":
            notes.append("qkv_layout is not used, since the source records the order of its own QKV rows.")
        return Plan(
            artifacts,
            provenance={"source_qkv_layout": layout, "quantization": result.config.get("quantization")},
            notes=notes,
            claims=("*.safetensors", INDEX, "quantization.json"),
        )


def _is_matrix(name: str, tensor: Tensor) -> bool:
    return name.endswith(".weight") and len(tensor.shape) == 2


def _heads(model: Model) -> tuple[int, int]:
    """The number and size of the heads, checked against every QKV."""
    if not model.config:
        raise ConvlibError(f"{model.origin.name} has no config.json. Put that of H3's transformer beside the weights.")
    if renamed := next((name for name in model.tensors if name.endswith(".attn.to_q.weight")), None):
        raise ConvlibError(f"{renamed} is a name of diffusers. Use MiniMax's own folder, such as FL2VA/transformer.")
    heads, size = (setting(model.config, key, int) for key in ("num_attention_heads", "attention_head_dim"))
    for name, tensor in model.tensors.items():
        if name.endswith((f"{QKV}.weight", f"{QKV}.bias")) and (heads < 1 or tensor.shape[:1] != (3 * heads * size,)):
            raise ConvlibError(
                f"{name} has the shape {list(tensor.shape)}, but config.json gives 3 x {heads} heads of {size}. "
                "Use the config that came with the weights."
            )
    return heads, size


def _source_layout(model: Model, options: H3Options, fused: list[str]) -> tuple[str, set[str]]:
    """What to record of the source, and which of its QKVs are grouped."""
    if GROUPED in model.config:
        grouped = set(map(str, setting(model.config, GROUPED, list)))
        if grouped and model.adapters:
            raise ConvlibError("The source's QKV rows are regrouped, so adapters do not fit. Use the original weights.")
        return "recorded", grouped
    if model.packed and "quantization.json" in model.packed.files:
        # Made for the same loader by another converter, so it follows the same convention.
        return "recorded", {module for module in fused if f"{module}.scales" in model.packed.tensors}
    if _is_repack(model) and fused and options.qkv_layout is None:
        raise ConvlibError(
            f"{model.origin.name} is a repack, whose QKV rows may be in either order. "
            "Set qkv_layout to grouped, as most repacks are, or to interleaved."
        )
    return options.qkv_layout or "interleaved", set(fused if options.qkv_layout == "grouped" else ())


def _is_repack(model: Model) -> bool:
    pruned = any(name.endswith("adaln_t_table") for name in model.tensors)
    named_for_comfyui = any(file.name.lower().startswith(("minimax_h3", "minimax-h3")) for file in model.weight_files)
    return pruned or named_for_comfyui or model.metadata.get("format") == "mlx"
