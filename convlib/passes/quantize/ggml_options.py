"""The keys that choose ggml's types. What cannot work is refused as they are read, before any download."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from convlib.errors import ConvlibError, unknown
from convlib.options import Options
from convlib.passes.quantize.ggml_presets import ALIASES, PRESETS
from convlib.passes.quantize.rules import Rule
from convlib.tensor.dtypes import FLOATS, SHORT_NAMES
from convlib.tensor.ggml_types import TYPES

KEEP = "keep"
COPY = "COPY"
"""The preset that leaves every type as it is."""
TYPE_NAMES = (*FLOATS, *(name for name, row in TYPES.items() if row.encoder), KEEP)

if TYPE_CHECKING:
    PresetName = str
    TypeName = str
else:
    PresetName = Literal[(*PRESETS, *ALIASES, COPY)]
    TypeName = Literal[TYPE_NAMES]


class Quantizing(Options, frozen=True, kw_only=True):
    quant: Annotated[tuple[PresetName, ...], Meta(description="llama-quantize's presets, such as Q4_K_M")] = ()
    rules: Annotated[tuple[Rule, ...], Meta(description="types for matching weights, such as attn_v=Q8_0")] = ()
    imatrix: Annotated[Path | None, Meta(description="importance matrix from llama-imatrix")] = None
    token_embedding_type: Annotated[TypeName | None, Meta(description="type of the embedding, such as Q8_0")] = None
    output_tensor_type: Annotated[TypeName | None, Meta(description="type of the output, such as Q8_0")] = None
    pure: Annotated[bool, Meta(description="give every matrix the preset's usual type")] = False

    def __post_init__(self) -> None:
        overrides = self.rules or self.token_embedding_type or self.output_tensor_type
        if self.imatrix and not (self.quant or overrides):
            raise ConvlibError("An imatrix guides quantizing, and nothing is quantized. Set `quant`, such as Q4_K_M.")
        if self.pure and not self.quant:
            raise ConvlibError("`pure` changes a preset, and there is none. Set `quant`, such as Q4_K_M.")
        kept = SHORT_NAMES[self.dtype] if self.dtype else None
        if kept and self.quant and not self.rules and all(each in FLOATS and each != kept for each in self.quant):
            raise ConvlibError(f"quant = {self.quant[0]} and dtype = {self.dtype} disagree. Leave out one of them.")
        needy = [preset for preset in self.quant if preset in PRESETS and PRESETS[preset].needs_imatrix]
        needy += [type for type in map(rule_type, self.rules) if type != KEEP and TYPES[type].importance == "needed"]
        if needy and not self.imatrix:
            raise ConvlibError(
                f"{', '.join(dict.fromkeys(needy))} cannot be made without an importance matrix. "
                "Measure one with llama-imatrix, and give it as `imatrix`."
            )


AnyQuantizing = TypeVar("AnyQuantizing", bound=Quantizing)


def variants(options: AnyQuantizing) -> dict[str, AnyQuantizing]:
    """The options of each preset, under a name such as `q4_k_m`."""
    presets = [ALIASES.get(preset, preset) for preset in options.quant]
    return {preset.lower(): replace(options, quant=(preset,)) for preset in presets} or {"": options}


def rule_type(rule: Rule) -> str:
    words = [*rule.words, *rule.read(["type"]).values()]
    if len(words) != 1:
        raise ConvlibError(f"The rule {rule} must name one type, as in {rule.pattern}=Q8_0 or {rule.pattern}=keep.")
    known = {type.upper(): type for type in TYPE_NAMES}
    if words[0].upper() not in known:
        raise unknown(f"type in the rule for {rule.pattern}:", words[0], TYPE_NAMES)
    return known[words[0].upper()]
