"""llama-quantize's presets: the type that each gives to each weight, before any fallback."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from convlib.errors import ConvlibError
from convlib.formats.gguf import Metadata
from convlib.passes.quantize.ggml_roles import Place
from convlib.tensor.base import Shape
from convlib.tensor.dtypes import FLOATS


class Preset(NamedTuple):
    file_type: int
    """Its number in `general.file_type`."""
    usual: str
    """The type of most weights."""
    embedding: str | None = None
    """Of an embedding that is not tied, if not the usual type."""
    output: str = "Q6_K"
    needs_imatrix: bool = False


PRESETS = {
    "F32": Preset(0, "F32", output="F32"),
    "F16": Preset(1, "F16", output="F16"),
    "BF16": Preset(32, "BF16", output="BF16"),
    "Q8_0": Preset(7, "Q8_0", output="Q8_0"),
    "Q6_K": Preset(18, "Q6_K"),
    "Q5_K_M": Preset(17, "Q5_K"),
    "Q5_K_S": Preset(16, "Q5_K"),
    "Q5_1": Preset(9, "Q5_1"),
    "Q5_0": Preset(8, "Q5_0"),
    "Q4_K_M": Preset(15, "Q4_K"),
    "Q4_K_S": Preset(14, "Q4_K"),
    "Q4_1": Preset(3, "Q4_1"),
    "Q4_0": Preset(2, "Q4_0"),
    "IQ4_NL": Preset(25, "IQ4_NL"),
    "IQ4_XS": Preset(30, "IQ4_XS"),
    "Q3_K_L": Preset(13, "Q3_K"),
    "Q3_K_M": Preset(12, "Q3_K"),
    "Q3_K_S": Preset(11, "Q3_K"),
    "IQ3_M": Preset(27, "IQ3_S"),
    "IQ3_S": Preset(26, "IQ3_S"),
    "IQ3_XS": Preset(22, "IQ3_S", needs_imatrix=True),
    "IQ3_XXS": Preset(23, "IQ3_XXS", "IQ3_S", "Q5_K", needs_imatrix=True),
    "Q2_K": Preset(10, "Q2_K"),
    "Q2_K_S": Preset(21, "Q2_K", needs_imatrix=True),
    "IQ2_M": Preset(29, "IQ2_S", "IQ3_S", "Q5_K", needs_imatrix=True),
    "IQ2_S": Preset(28, "IQ2_XS", "IQ3_S", "Q5_K", needs_imatrix=True),
    "IQ2_XS": Preset(20, "IQ2_XS", "Q2_K", "Q5_K", needs_imatrix=True),
    "IQ2_XXS": Preset(19, "IQ2_XXS", "Q2_K", "Q5_K", needs_imatrix=True),
    "IQ1_M": Preset(31, "IQ1_M", "Q2_K", "Q5_K", needs_imatrix=True),
    "IQ1_S": Preset(24, "IQ1_S", "Q2_K", "Q5_K", needs_imatrix=True),
    "TQ2_0": Preset(37, "TQ2_0", "Q4_K"),
    "TQ1_0": Preset(36, "TQ1_0", "Q4_K"),
    "Q1_0": Preset(40, "Q1_0"),
    "MXFP4_MOE": Preset(38, "MXFP4", "Q8_0", "Q8_0"),
}
LARGE_FORMS = {"Q6_K_L": "Q6_K", "Q5_K_L": "Q5_K_M", "Q4_K_L": "Q4_K_M", "Q3_K_XL": "Q3_K_L", "Q2_K_L": "Q2_K"}
"""Publishers' names for a preset with its embedding and output in Q8_0."""
PRESETS |= {name: PRESETS[base]._replace(embedding="Q8_0", output="Q8_0") for name, base in LARGE_FORMS.items()}
ALIASES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}

_DEPTHS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


@dataclass(frozen=True)
class Traits:
    """What the presets ask about a model. Where layers differ in their heads, the first layer's count."""

    architecture: str
    layers: int
    heads: int
    kv_heads: int
    experts: int = 0
    draft_layers: int = 0
    """The last layers, for multi-token prediction. llama-imatrix does not run them."""

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> Self:
        if "general.architecture" not in metadata:
            raise ConvlibError("The GGUF file has no general.architecture, so it is no model. Check the source.")
        architecture = str(metadata["general.architecture"].decode())

        def count(suffix: str, default: int = 0) -> int:
            key = f"{architecture}.{suffix}"
            value = metadata[key].decode() if key in metadata else default
            first = value[0] if isinstance(value, list) and value else value
            if not isinstance(first, int):
                raise ConvlibError(f"{key} is {value!r:.60} in the GGUF file, which is no count. Check the source.")
            return first

        heads = count("attention.head_count")
        kv_heads = count("attention.head_count_kv", heads)
        experts, draft_layers = count("expert_count"), count("nextn_predict_layers")
        return cls(architecture, count("block_count"), heads, kv_heads, experts, draft_layers)

    @property
    def has_few_kv_heads(self) -> bool:
        """Then the values are small, and more bits for them cost little."""
        return 0 < 4 * self.kv_heads <= self.heads

    @property
    def is_70b(self) -> bool:
        """As llama.cpp tells it, by the depth."""
        is_65b = self.architecture.startswith("llama") and self.heads == self.kv_heads
        return self.layers == _DEPTHS_OF_70B.get(self.architecture) and not is_65b


def preset_type(preset: str, place: Place, shape: Shape, traits: Traits, has_imatrix: bool) -> str:
    row, mix = PRESETS[preset], LARGE_FORMS.get(preset, preset)
    if row.usual in FLOATS:
        return row.usual
    if place.role == "output":
        # Q6_K falls back to Q8_0 by itself.
        is_ragged = row.output == "Q5_K" and shape[-1] % 256 != 0
        return "Q8_0" if is_ragged or traits.architecture == "falcon" else row.output
    if place.role == "token_embd":
        return row.embedding or row.usual
    if place.role == "sensitive":
        return "Q8_0"
    if mix == "MXFP4_MOE":
        return "MXFP4" if len(shape) > 2 and shape[-3] > 1 else "Q8_0"
    if mix.startswith(("IQ1", "IQ2")):
        return _lowest_mix(mix, place, traits) or row.usual
    if traits.experts == 8 and place.role in ("attn_k", "attn_v"):
        return "Q8_0"
    if place.role == "attn_v":
        type = _values(mix, place, traits) or row.usual
        return "Q5_K" if traits.is_70b and type in ("Q3_K", "Q4_K") else type
    return _other_roles(mix, place, traits, has_imatrix) or row.usual


# Each function below gives the type that a preset puts in place of its usual one, or None.


def _lowest_mix(mix: str, place: Place, traits: Traits) -> str | None:
    """The presets of one and two bits."""
    raised = "IQ3_S" if mix in ("IQ2_S", "IQ2_M") else "Q2_K"
    match place.role:
        case "attn_v":
            return "Q4_K" if traits.has_few_kv_heads or traits.experts >= 4 else raised
        case "attn_k" if traits.experts == 8:
            return "Q4_K"
        case "attn_output" if traits.experts == 8:
            return "Q5_K"
        case "attn_output":
            return {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": raised, "IQ2_M": raised}.get(mix)
        case "ffn_down" if place.rank < traits.layers // 8:
            return raised
    return None


def _values(mix: str, place: Place, traits: Traits) -> str | None:
    match mix:
        case "Q5_K_M" | "Q4_K_M" if _is_favoured(place.rank, place.peers):
            return "Q6_K"
        case "Q4_K_S" if place.rank < 4:
            return "Q5_K"
        case "IQ4_NL" | "IQ4_XS" if traits.has_few_kv_heads:
            return "Q5_K"
        case "Q3_K_M" if place.rank < 2:
            return "Q5_K"
        case "IQ3_S" | "IQ3_XS" | "IQ3_XXS" | "Q2_K" | "Q2_K_S" if traits.has_few_kv_heads:
            return "Q4_K"
    return {"Q3_K_L": "Q5_K", "Q3_K_M": "Q4_K", "IQ3_M": "Q4_K", "Q2_K": "Q3_K"}.get(mix)


def _other_roles(mix: str, place: Place, traits: Traits, has_imatrix: bool) -> str | None:
    depth = place.layer if traits.experts > 1 and place.layer is not None else place.rank
    match place.role:
        case "attn_q" | "attn_k":
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(mix)
        case "attn_output":
            return _attention_output(mix, traits)
        case "ffn_up" | "ffn_gate" if mix == "IQ3_XS" and traits.layers // 8 <= depth < 7 * traits.layers // 8:
            return "IQ3_XXS"
        case "ffn_down" if traits.architecture == "falcon" and mix in ("Q4_K_M", "Q4_K_S", "Q3_K_L", "Q3_K_M"):
            return _falcons_down(mix, depth, traits.layers)
        case "ffn_down":
            return _down(mix, depth, traits, has_imatrix)
    return None


def _attention_output(mix: str, traits: Traits) -> str | None:
    if traits.architecture == "falcon":
        return "Q4_K" if mix == "Q3_K_L" else None
    if traits.experts == 8:
        is_raised = mix.startswith(("Q4_K", "IQ4", "IQ3")) or mix in ("Q3_K_M", "Q3_K_S", "Q2_K")
        return "Q5_K" if is_raised else None
    return {"Q3_K_L": "Q5_K", "Q3_K_M": "Q4_K", "IQ3_M": "Q4_K", "IQ3_XXS": "IQ3_S", "Q2_K": "Q3_K"}.get(mix)


def _down(mix: str, depth: int, traits: Traits, has_imatrix: bool) -> str | None:
    is_early, is_favoured = depth < traits.layers // 8, _is_favoured(depth, traits.layers)
    match mix:
        case "Q5_K_M" | "Q4_K_M" if is_favoured:
            return "Q6_K"
        case "Q5_0" | "Q4_0" if is_early and has_imatrix:
            return mix.replace("_0", "_1")
        case "IQ4_NL" | "IQ4_XS" if is_early and not has_imatrix:
            return "Q5_K"
        case "Q4_K_S" if is_early:
            return "Q5_K"
        case "Q3_K_M" if depth < traits.layers // 16:
            return "Q5_K"
        case "IQ3_M" | "Q2_K_S" if is_early:
            return "Q4_K"
        case "IQ3_M" if is_favoured and traits.experts == 8:
            return "Q4_K"
    return {"Q3_K_L": "Q5_K", "Q3_K_M": "Q4_K", "Q2_K": "Q3_K"}.get(mix)


def _falcons_down(mix: str, depth: int, layers: int) -> str | None:
    if mix in ("Q4_K_M", "Q3_K_M") and depth < layers // 16:
        return "Q6_K" if mix == "Q4_K_M" else "Q5_K"
    if mix in ("Q4_K_M", "Q3_K_M") and _is_favoured(depth, layers):
        return "Q5_K" if mix == "Q4_K_M" else "Q4_K"
    return "Q4_K" if mix == "Q3_K_L" else None


def _is_favoured(index: int, count: int) -> bool:
    """The first eighth, the last eighth, and every third between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
