"""From tensors in GGUF's names to typed GGUF tensors, as llama-quantize would make them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from convlib.errors import ConvlibError
from convlib.formats.gguf import GgufTensor, Value, plain, u32
from convlib.passes.quantize.ggml_importance import imatrix_metadata, matching_imatrix
from convlib.passes.quantize.ggml_options import COPY, KEEP, Quantizing, rule_type, variants
from convlib.passes.quantize.ggml_presets import ALIASES, PRESETS, Traits, preset_type
from convlib.passes.quantize.ggml_roles import EMBEDDINGS, OUTPUT, Place, layer_of, places
from convlib.passes.quantize.rules import assign
from convlib.sources.imatrix import Imatrix
from convlib.tensor.base import Tensor
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import FLOATS, SHORT_NAMES
from convlib.tensor.encoding import decode, encode, moves
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.ggml_types import TYPES

__all__ = ["Quantized", "Quantizing", "Traits", "commonest_dtype", "float_values", "quantize", "typed", "variants"]

QUANTIZATION_VERSION = 2
MXFP4 = GgmlEncoding("MXFP4")


@dataclass(frozen=True)
class Quantized:
    tensors: dict[str, GgufTensor]
    metadata: dict[str, Value]
    """Under COPY it lacks the file's type, which stays the source's."""
    notes: list[str]
    preset: str


def typed(tensor: Tensor, type: str, importance: Tensor | None = None) -> GgufTensor:
    """A float tensor as one of ggml's types. Rows that do not divide into its blocks are refused."""
    if type in FLOATS:
        return plain(cast(tensor, type))
    (blocks,) = encode(tensor, GgmlEncoding(type), importance)
    return GgufTensor(type, tensor.shape, blocks)


def float_values(weight: Tensor | GgufTensor) -> Tensor:
    """The numbers that a weight stands for. Blocks are decoded to F32."""
    if isinstance(weight, Tensor):
        return weight
    if TYPES[weight.type].block_size == 1:
        return weight.data
    return decode([weight.data], GgmlEncoding(weight.type), weight.shape[-1], "F32")


def quantize(
    weights: Mapping[str, Tensor | GgufTensor],
    options: Quantizing,
    traits: Traits,
    source_names: Mapping[str, Sequence[str]] | None = None,
    *,
    merged: Mapping[str, Tensor] | None = None,
) -> Quantized:
    """One variant's tensors, in the order given. Rules match a weight's GGUF name, or any of its `source_names`.

    A GgufTensor stays as it is unless it needs another type, or `merged` has new values for it.
    Any other tensor that is no matrix becomes F32.
    """
    merged = merged or {}
    stored = {name: weight for name, weight in weights.items() if isinstance(weight, GgufTensor)}
    values = {name: merged.get(name) or float_values(weight) for name, weight in weights.items()}
    shapes = {name: tensor.shape for name, tensor in values.items()}
    placed = places(shapes, traits.architecture)
    placed = {name: place for name, place in placed.items() if values[name].dtype in FLOATS}
    matrices = {name: values[name] for name in values if name in placed}
    dtype = SHORT_NAMES[options.dtype] if options.dtype else None
    preset = ALIASES.get(options.quant[0], options.quant[0]) if options.quant else COPY
    if preset == COPY and (dtype or not stored):
        preset = dtype or commonest_dtype(matrices)

    chosen = _chosen_types(placed, options, source_names or {})
    types = {name: stored[name].type if name in stored else "F32" for name in values}
    wanted = {}
    for name, tensor in matrices.items():
        wanted[name] = chosen.get(name) or _type_by_preset(preset, placed[name], tensor, options, traits)
        if wanted[name] == KEEP:
            wanted[name] = dtype or (stored[name].type if name in stored else tensor.dtype)
        types[name] = _fitting_type(wanted[name], tensor.shape[-1], dtype or "F16")
    untouched = {name for name, tensor in stored.items() if types[name] == tensor.type and name not in merged}
    changed = {name: type for name, type in types.items() if name not in untouched}

    imatrix = matching_imatrix(options.imatrix, shapes, traits) if options.imatrix else None
    guided = [name for name, type in changed.items() if TYPES[type].importance != "ignored"]
    importance = {name: imatrix.for_weight(name, shapes[name]) if imatrix else None for name in guided}
    _check_importance(imatrix, {name: types[name] for name in guided if importance[name] is None}, preset)
    tensors = {
        name: stored[name] if name in untouched else typed(tensor, types[name], importance.get(name))
        for name, tensor in values.items()
    }

    metadata = _type_metadata(preset, types.values())
    notes = _fallback_notes(matrices, wanted, types)
    notes += _mxfp4_notes(preset, {type for name, type in types.items() if name not in chosen})
    if again := [name for name in changed if name in stored and TYPES[stored[name].type].block_size > 1]:
        notes.append(f"{len(again):,} weights were quantized in the source, and keep that error beside any new one.")
    if imatrix:
        metadata |= imatrix_metadata(imatrix)
        notes += _imatrix_notes(imatrix, importance)
    return Quantized(tensors, metadata, notes, preset)


def commonest_dtype(matrices: Mapping[str, Tensor]) -> str:
    sizes: Counter[str] = Counter()
    for tensor in matrices.values():
        sizes[tensor.dtype] += tensor.size
    return max(FLOATS, key=lambda dtype: sizes[dtype])


def _chosen_types(
    matrices: Mapping[str, Place], options: Quantizing, source_names: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """The types that the user set. The key for a weight comes before any rule, as in llama-quantize."""
    outputs = [name for name, place in matrices.items() if place.role == "output"]
    aliases = {name: [name, *source_names.get(name, ())] for name in matrices}
    for name in {OUTPUT, EMBEDDINGS[0]}.intersection(outputs):
        aliases[name] += [OUTPUT, "lm_head.weight"]
    types = {name: rule_type(rule) for name, rule in assign(options.rules, aliases).items()}
    if options.output_tensor_type:
        # To a tied embedding, a rule is nearer than the key of the output.
        types |= {name: options.output_tensor_type for name in outputs if name == OUTPUT or name not in types}
    if options.token_embedding_type:
        types |= {name: options.token_embedding_type for name in EMBEDDINGS if name in matrices}
    return types


def _type_by_preset(preset: str, place: Place, tensor: Tensor, options: Quantizing, traits: Traits) -> str:
    if preset == COPY:
        return KEEP
    if options.pure:
        type = PRESETS[preset].usual
    else:
        type = preset_type(preset, place, tensor.shape, traits, has_imatrix=bool(options.imatrix))
    if len(tensor.shape) == 3 and moves(tensor, MXFP4):
        # Experts leave the codes that they were trained in only for a smaller type.
        columns = tensor.shape[-1]
        if TYPES[_fitting_type(type, columns, "F16")].row_bytes(columns) >= TYPES["MXFP4"].row_bytes(columns):
            return "MXFP4"
    return type


def _fitting_type(wanted: str, columns: int, last_resort: str) -> str:
    candidates = (wanted, TYPES[wanted].fallback or wanted, last_resort)
    return next(type for type in candidates if columns % TYPES[type].block_size == 0)


def _check_importance(imatrix: Imatrix | None, unguided: Mapping[str, str], preset: str) -> None:
    """Refuse the weights whose types would ruin them without importance. As in llama-quantize, the ends are exempt."""
    needy = {name for name, row in TYPES.items() if row.importance == "needed"}
    if preset == "Q2_K_S":
        needy.add("Q2_K")
    ruined = [name for name, type in unguided.items() if type in needy and name not in (OUTPUT, *EMBEDDINGS)]
    if ruined:
        lack = f"{imatrix.name} lacks it" if imatrix else "there is no `imatrix`"
        raise ConvlibError(
            f"{unguided[ruined[0]]} needs importance, and {lack} for {_by_role(ruined)}. Measure it with "
            f"llama-imatrix, or choose another type with a rule such as {ruined[0].removesuffix('.weight')}=Q4_K."
        )


def _type_metadata(preset: str, types: Collection[str]) -> dict[str, Value]:
    version = {"general.quantization_version": u32(QUANTIZATION_VERSION)}
    if preset == COPY:
        return version
    file_type = PRESETS["MXFP4_MOE" if preset in FLOATS and "MXFP4" in types else preset].file_type
    return {"general.file_type": u32(file_type), **version}


def _mxfp4_notes(preset: str, types: Collection[str]) -> list[str]:
    if preset == "MXFP4_MOE" and "MXFP4" not in types:
        return ["No weight is MXFP4: MXFP4_MOE gives that type to experts alone, and Q8_0 to the rest."]
    if preset not in ("MXFP4_MOE", COPY) and "MXFP4" in types:
        return ["Weights that are MXFP4 in the source stay MXFP4: another type would only add error or size."]
    return []


def _imatrix_notes(imatrix: Imatrix, importance: Mapping[str, Tensor | None]) -> list[str]:
    if not importance:
        return [f"{imatrix.name} changes nothing here: no weight is encoded in a type that uses an imatrix."]
    # llama-imatrix leaves out the embedding and the output unless it is asked for them.
    missing = [name for name, found in importance.items() if found is None and name.startswith("blk.")]
    return [f"Quantized without importance, as {imatrix.name} lacks them: {_by_role(missing)}."] if missing else []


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
        layer = layer_of(name)
        numbers = layers.setdefault(name.removesuffix(".weight").removeprefix(f"blk.{layer}."), [])
        if layer is not None:
            numbers.append(layer)
    return ", ".join(f"{role} ({_spans(set(numbers))})" if numbers else role for role, numbers in layers.items())


def _spans(layers: set[int]) -> str:
    firsts = sorted(layer for layer in layers if layer - 1 not in layers)
    lasts = sorted(layer for layer in layers if layer + 1 not in layers)
    spans = (f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True))
    return ("layers " if len(layers) > 1 else "layer ") + ", ".join(spans)
