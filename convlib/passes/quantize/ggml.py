"""From named float tensors to typed GGUF tensors: the keys `quant`, `rules` and `imatrix`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from convlib.errors import ConvlibError, some, unknown
from convlib.formats.gguf import TYPES, GgufTensor, Value, plain, string, u32
from convlib.options import Options
from convlib.passes.quantize.ggml_presets import ALIASES, PRESETS, PresetName, Traits, is_matrix, preset_type
from convlib.passes.quantize.rules import Rule, assign
from convlib.sources.imatrix import Imatrix, read_imatrix
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import FLOATS, SHORT_NAMES
from convlib.tensor.encoding import encode, moves
from convlib.tensor.ggml_encoding import GgmlEncoding

__all__ = ["Quantized", "Quantizing", "Traits", "quantize", "typed", "variants"]

QUANTIZATION_VERSION = 2
KEEP = "keep"
MXFP4 = GgmlEncoding("MXFP4")


class Quantizing(Options, frozen=True, kw_only=True):
    quant: Annotated[tuple[PresetName, ...], Meta(description="llama-quantize's presets, such as Q4_K_M")] = ()
    rules: Annotated[tuple[Rule, ...], Meta(description="types for matching weights, such as attn_v=Q8_0")] = ()
    imatrix: Annotated[Path | None, Meta(description="importance matrix from llama-imatrix")] = None

    def __post_init__(self) -> None:
        if self.imatrix and not (self.quant or self.rules):
            raise ConvlibError("An imatrix guides quantizing, and nothing is quantized. Set `quant`, such as Q4_K_M.")
        kept = SHORT_NAMES[self.dtype] if self.dtype else None
        if kept and self.quant and not self.rules and all(each in FLOATS and each != kept for each in self.quant):
            raise ConvlibError(f"quant = {self.quant[0]} and dtype = {self.dtype} disagree. Leave out one of them.")
        for rule in self.rules:
            _rule_type(rule)


@dataclass(frozen=True)
class Quantized:
    tensors: dict[str, GgufTensor]
    metadata: dict[str, Value]
    notes: list[str]
    preset: str


AnyQuantizing = TypeVar("AnyQuantizing", bound=Quantizing)


def variants(options: AnyQuantizing) -> dict[str, AnyQuantizing]:
    """The options of each preset, under a name such as `q4_k_m`."""
    presets = [ALIASES.get(preset, preset) for preset in options.quant]
    return {preset.lower(): replace(options, quant=(preset,)) for preset in presets} or {"": options}


def typed(tensor: Tensor, type: str, importance: Tensor | None = None) -> GgufTensor:
    """A float tensor as one of ggml's types. Rows that do not divide into its blocks are refused."""
    if type in FLOATS:
        return plain(cast(tensor, type))
    (blocks,) = encode(tensor, GgmlEncoding(type), importance)
    return GgufTensor(type, tensor.shape, blocks)


def quantize(
    weights: Mapping[str, Tensor], options: Quantizing, traits: Traits, source_names: Mapping[str, Sequence[str]]
) -> Quantized:
    """One variant's tensors, in the order given. Rules match a weight's GGUF name, or any of its `source_names`."""
    matrices = {name: tensor for name, tensor in weights.items() if is_matrix(name, len(tensor.shape))}
    kept = SHORT_NAMES[options.dtype] if options.dtype else None
    preset = ALIASES.get(options.quant[0], options.quant[0]) if options.quant else kept or _commonest_dtype(matrices)
    imatrix = _matching_imatrix(options.imatrix, matrices) if options.imatrix else None

    wanted = _wanted_types(matrices, preset, options, traits, source_names)
    types = {name: _fitting_type(wanted[name], tensor.shape[-1], kept or "F16") for name, tensor in matrices.items()}
    guided = [name for name, type in types.items() if TYPES[type].importance != "ignored"]
    importance = {name: imatrix.for_weight(name, matrices[name].shape) for name in guided} if imatrix else {}
    tensors = {name: typed(tensor, types.get(name, "F32"), importance.get(name)) for name, tensor in weights.items()}

    notes = _fallback_notes(matrices, wanted, types)
    has_mxfp4 = "MXFP4" in types.values()
    if has_mxfp4 and preset != "MXFP4_MOE":
        notes.append("Weights that are MXFP4 in the source stay MXFP4: another type would only add error or size.")
    file_type = PRESETS["MXFP4_MOE" if has_mxfp4 and preset in FLOATS else preset].file_type
    metadata = {"general.file_type": u32(file_type), "general.quantization_version": u32(QUANTIZATION_VERSION)}
    if imatrix:
        metadata |= _imatrix_metadata(imatrix)
        notes += _imatrix_notes(imatrix, importance)
    return Quantized(tensors, metadata, notes, preset)


def _commonest_dtype(matrices: Mapping[str, Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in matrices.values():
        sizes[tensor.dtype] += tensor.size
    return max(FLOATS, key=lambda dtype: sizes[dtype])


def _rule_type(rule: Rule) -> str:
    words = [*rule.words, *rule.read(["type"]).values()]
    if len(words) != 1:
        raise ConvlibError(f"The rule {rule} must name one type, as in {rule.pattern}=Q8_0 or {rule.pattern}=keep.")
    encoded = [type for type, row in TYPES.items() if row.encoder]
    known = {type.upper(): type for type in (*encoded, "MXFP4", *FLOATS, KEEP)}
    if words[0].upper() not in known:
        raise unknown(f"type in the rule for {rule.pattern}:", words[0], known.values())
    return known[words[0].upper()]


def _wanted_types(
    matrices: Mapping[str, Tensor],
    preset: str,
    options: Quantizing,
    traits: Traits,
    source_names: Mapping[str, Sequence[str]],
) -> dict[str, str]:
    """Each matrix's type by the rules, else by the preset."""
    output = "output.weight" if "output.weight" in matrices else "token_embd.weight"
    aliases = {name: [name, *source_names.get(name, ())] for name in matrices}
    if output in aliases:
        aliases[output] += ["output.weight", "lm_head.weight"]
    rules = assign(options.rules, aliases)

    types = {}
    for name, tensor in matrices.items():
        is_expert = len(tensor.shape) == 3
        if name in rules:
            type = _rule_type(rules[name])
        elif is_expert and (preset == "MXFP4_MOE" or moves(tensor, MXFP4)):
            type = "MXFP4"
        else:
            type = preset_type(preset, name, traits, is_output=name == output, has_imatrix=bool(options.imatrix))
        if type == "MXFP4" and not moves(tensor, MXFP4):
            raise ConvlibError(
                f"{name} is not MXFP4 in the source, or an adapter changes it, and convlib only moves MXFP4 codes. "
                "Choose another type, such as Q4_K_M."
            )
        types[name] = type if type != KEEP else SHORT_NAMES.get(options.dtype or "", tensor.dtype)
    if preset == "MXFP4_MOE" and "MXFP4" not in types.values():
        raise ConvlibError("MXFP4_MOE is for models with MXFP4 experts, and this one has none. Choose Q8_0 or Q4_K_M.")
    return types


def _fitting_type(wanted: str, columns: int, last_resort: str) -> str:
    candidates = (wanted, TYPES[wanted].fallback or wanted, last_resort)
    return next(type for type in candidates if columns % TYPES[type].block_size == 0)


def _fallback_notes(matrices: Mapping[str, Tensor], wanted: Mapping[str, str], types: Mapping[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, tensor in matrices.items():
        if types[name] != wanted[name]:
            groups[tensor.shape[-1], wanted[name], types[name]].append(name)
    return [
        f"{given} in place of {refused}, as rows of {columns:,} do not divide by {TYPES[refused].block_size}: "
        f"{_by_role(names)}."
        for (columns, refused, given), names in groups.items()
    ]


def _by_role(names: Sequence[str]) -> str:
    """Every name, in few words: `token_embd, attn_v (layers 0-2, 5)`."""
    layers: dict[str, list[int]] = {}
    for name in names:
        *block, role = name.removesuffix(".weight").split(".")
        layers.setdefault(role, []).extend(map(int, block[1:]))
    return ", ".join(f"{role} ({_spans(set(numbers))})" if numbers else role for role, numbers in layers.items())


def _spans(layers: set[int]) -> str:
    firsts = sorted(layer for layer in layers if layer - 1 not in layers)
    lasts = sorted(layer for layer in layers if layer + 1 not in layers)
    spans = (f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True))
    return ("layers " if len(layers) > 1 else "layer ") + ", ".join(spans)


def _matching_imatrix(path: Path, matrices: Mapping[str, Tensor]) -> Imatrix:
    imatrix = read_imatrix(path)
    imatrix.check_covers(matrices)
    for name, tensor in matrices.items():
        imatrix.for_weight(name, tensor.shape)
    in_layers = (name for name in imatrix.importance if name.startswith("blk.") and is_matrix(name, 2))
    if strays := [name for name in in_layers if name not in matrices]:
        raise imatrix.mismatch(f"this one has no {some(strays, 3)}")
    return imatrix


def _imatrix_metadata(imatrix: Imatrix) -> dict[str, Value]:
    # llama-quantize records the path as typed. Outputs get published, so only the name is kept.
    metadata = {"quantize.imatrix.file": string(imatrix.name)}
    if imatrix.dataset is not None:
        metadata["quantize.imatrix.dataset"] = string(imatrix.dataset)
    metadata["quantize.imatrix.entries_count"] = u32(len(imatrix.importance))
    if imatrix.chunks > 0:
        metadata["quantize.imatrix.chunks_count"] = u32(imatrix.chunks)
    return metadata


def _imatrix_notes(imatrix: Imatrix, importance: Mapping[str, Tensor | None]) -> list[str]:
    if not importance:
        return [f"{imatrix.name} changes nothing here: Q8_0, MXFP4 and the float types do not use an imatrix."]
    # llama-imatrix leaves out the embedding and the output unless it is asked for them.
    missing = [name for name, found in importance.items() if found is None and name.startswith("blk.")]
    return [f"Quantized without importance, as {imatrix.name} lacks them: {_by_role(missing)}."] if missing else []
