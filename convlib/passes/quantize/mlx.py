"""The keys that choose an MLX encoding, and the step from a module's weight to its codes, scales and biases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from convlib.errors import ConvlibError, some, unknown
from convlib.model import Model
from convlib.options import Options
from convlib.passes.quantize.rules import Rule, assign
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.encoding import encode
from convlib.tensor.mlx_encoding import MODES, MlxEncoding, mlx_encoding

Quantization = Mapping[str, Any]
"""`group_size`, `bits` and `mode`, as in a config's `quantization`. MLX's defaults fill any that is absent."""
Advice = bool | Quantization
"""What a loader would do with a module: keep it, quantize it as asked, or quantize it with settings of its own."""


class QuantizingOptions(Options, frozen=True, kw_only=True):
    bits: Annotated[tuple[int, ...], Meta(description="2, 3, 4, 5, 6 or 8; several give several variants")] = ()
    group_size: Annotated[int | None, Meta(description="weights that share a scale: 32, 64 or 128")] = None
    mode: Annotated[
        Literal["affine", "mxfp4", "nvfp4", "mxfp8"] | None, Meta(description="the encoding; affine if bits is set")
    ] = None
    rules: Annotated[tuple[Rule, ...], Meta(description="PATTERN=SETTING, such as lm_head=8 or down_proj=keep")] = ()
    fit: Annotated[
        Literal["range", "search"] | None, Meta(description="range gives MLX's bytes; search lowers the error")
    ] = None
    imatrix: Annotated[Path | None, Meta(description="llama.cpp importance matrix; implies fit = search")] = None

    def __post_init__(self) -> None:
        if self.imatrix and self.fit == "range":
            raise ConvlibError("An imatrix only guides fit = search. Leave out one of imatrix and fit = range.")
        idle = [key for key in ("group_size", "fit", "imatrix") if getattr(self, key) is not None]
        if idle and not (self.quantizes or self.rules):
            raise ConvlibError(f"{idle[0]} is set, but nothing is quantized. Set bits or mode too.")
        for bits in self.bits or [None]:
            mlx_encoding(self.mode, bits, self.group_size, self.chosen_fit)
        for rule in self.rules:
            _ruled(rule, self)

    @property
    def quantizes(self) -> bool:
        """Whether modules that no rule names are quantized."""
        return bool(self.bits or self.mode)

    @property
    def chosen_fit(self) -> str:
        return "search" if self.imatrix else self.fit or "range"

    @property
    def encoding(self) -> MlxEncoding:
        """What one variant asks for."""
        return mlx_encoding(self.mode, self.bits[0] if self.bits else None, self.group_size, self.chosen_fit)


AnyOptions = TypeVar("AnyOptions", bound=QuantizingOptions)


def variants_by_bits(options: AnyOptions) -> dict[str, AnyOptions]:
    """`4bit` and `8bit`, a mode such as `mxfp4`, or one unnamed variant that is not quantized."""
    if not options.quantizes:
        return {"": options}
    if options.encoding.mode != "affine":
        return {options.encoding.mode: options}
    return {f"{bits}bit": replace(options, bits=(bits,)) for bits in options.bits or [options.encoding.bits]}


class Quantized(Struct, frozen=True):
    tensors: dict[str, Tensor]
    encodings: dict[str, MlxEncoding]
    """By the path of each module that was quantized."""
    config: dict[str, Any]
    """The keys to add to config.json: `quantization` and `quantization_config`, or none."""
    notes: list[str]


def quantize(
    model: Model,
    tensors: Mapping[str, Tensor],
    modules: Mapping[str, Advice],
    options: QuantizingOptions,
    default: Quantization | None = None,
) -> Quantized:
    """Encode `PATH.weight` for each module path, as the first matching rule or else the advice says.

    `options` are one variant's. `default` replaces them at the top level of the config's `quantization`, and modules
    whose advice is that very object need no entry of their own.
    """
    asked = options.encoding
    rules = assign(options.rules, {path: [f"{path}.weight"] for path in modules})
    encodings: dict[str, MlxEncoding] = {}
    entries: dict[str, Quantization] = {}
    ragged: dict[tuple[int, int], list[str]] = {}
    for path, advice in modules.items():
        weight = tensors[f"{path}.weight"]
        if path in rules:
            choice = _ruled(rules[path], options)
        elif options.quantizes:
            choice = advice
        else:
            choice = False
        if not choice or weight.dtype not in FLOATS:
            continue
        encoding = asked if choice is True else _encoding(choice, options)
        if weight.shape[-1] % encoding.group_size:
            ragged.setdefault((weight.shape[-1], encoding.group_size), []).append(path)
            continue
        encodings[path] = encoding
        # As upstream does, name every module that has settings of its own, even those that equal the default.
        if choice is not True and choice is not default:
            entries[path] = choice
        elif choice is True and default:
            entries[path] = settings_of(asked)
    notes = [
        f"Left unquantized, since rows of {columns:,} do not divide into groups of {group}: {some(paths)}."
        for (columns, group), paths in ragged.items()
    ]
    importance: Mapping[str, Tensor] = {}
    if options.imatrix:
        from convlib.passes.quantize.mlx_importance import importance as importance_of

        searched = {path: tensors[f"{path}.weight"] for path in encodings if encodings[path].fit == "search"}
        importance, remarks = importance_of(model, options.imatrix, searched)
        notes += remarks
    result = dict(tensors)
    for path, encoding in encodings.items():
        parts = encode(tensors[f"{path}.weight"], encoding, importance.get(path))
        result |= {f"{path}.{name}": part for name, part in zip(encoding.part_names, parts, strict=True)}
    config = {}
    if encodings or options.quantizes:
        described = {**(default or settings_of(asked)), **entries}
        config = {"quantization": described, "quantization_config": described}
    return Quantized(result, encodings, config, notes)


def settings_of(encoding: MlxEncoding) -> dict[str, Any]:
    return {"group_size": encoding.group_size, "bits": encoding.bits, "mode": encoding.mode}


def _encoding(settings: Quantization, options: QuantizingOptions) -> MlxEncoding:
    mode = settings.get("mode", "affine")
    fit = options.chosen_fit if mode == "affine" else "range"
    return mlx_encoding(mode, settings.get("bits"), settings.get("group_size"), fit)


def _given(rule: Rule) -> dict[str, Any]:
    """The rule's settings by key, where a bare number is the bits and any other bare word the mode."""
    given: dict[str, Any] = rule.read(("bits", "group_size", "mode"))
    for word in rule.words:
        key = "bits" if word.isdecimal() else "mode"
        if key in given:
            raise _contradiction(rule)
        given[key] = word
    if not given:
        raise ConvlibError(f"The rule {rule} sets nothing. Give bits, group_size, mode or keep.")
    return given


def _contradiction(rule: Rule) -> ConvlibError:
    return ConvlibError(f"The rule {rule} contradicts itself. Give bits, group_size and mode once, or keep.")


def _ruled(rule: Rule, options: QuantizingOptions) -> Advice:
    """A rule is affine unless it names a mode, and takes the affine settings that it leaves out from the recipe."""
    given = _given(rule)
    if any(word.lower() == "keep" for word in rule.words):
        if len(given) > 1:
            raise _contradiction(rule)
        return False
    mode = given.pop("mode", "affine").lower()
    if mode not in MODES:
        raise unknown(f"setting in the rule for {rule.pattern}:", mode, [*MODES, "keep"])
    if not all(value.isdecimal() and len(value) < 9 for value in given.values()):
        raise ConvlibError(f"In the rule {rule}, bits and group_size must be whole numbers.")
    inherited = settings_of(options.encoding) if mode == options.encoding.mode else {}
    numbers = inherited | {key: int(value) for key, value in given.items()}
    try:
        return settings_of(mlx_encoding(mode, numbers.get("bits"), numbers.get("group_size")))
    except ConvlibError as error:
        raise ConvlibError(f"In the rule {rule}: {error}") from None
