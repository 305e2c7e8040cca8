"""llama-quantize's presets: the type that each gives to each weight."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

PresetName = Literal[
    "F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0",
    "Q5_K", "Q4_K", "MXFP4_MOE",
]  # fmt: skip


class Preset(NamedTuple):
    file_type: int
    """Its number in `general.file_type`."""
    usual: str
    """The type of most weights."""


PRESETS = {
    "F32": Preset(0, "F32"),
    "F16": Preset(1, "F16"),
    "BF16": Preset(32, "BF16"),
    "Q8_0": Preset(7, "Q8_0"),
    "Q6_K": Preset(18, "Q6_K"),
    "Q5_K_M": Preset(17, "Q5_K"),
    "Q5_K_S": Preset(16, "Q5_K"),
    "Q5_1": Preset(9, "Q5_1"),
    "Q5_0": Preset(8, "Q5_0"),
    "Q4_K_M": Preset(15, "Q4_K"),
    "Q4_K_S": Preset(14, "Q4_K"),
    "Q4_1": Preset(3, "Q4_1"),
    "Q4_0": Preset(2, "Q4_0"),
    # The experts keep their source's codes, as under every preset.
    "MXFP4_MOE": Preset(38, "Q8_0"),
}
ALIASES = {"Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


@dataclass(frozen=True)
class Traits:
    """What the presets ask about a model."""

    architecture: str
    layers: int
    heads: int
    kv_heads: int
    experts: int = 0

    @property
    def is_70b(self) -> bool:
        """As llama.cpp tells it, by the depth."""
        grouped_llama = self.architecture == "llama" and self.heads != self.kv_heads
        return self.layers == 80 and (grouped_llama or self.architecture == "qwen2")


def is_matrix(name: str, axes: int) -> bool:
    """Whether a preset applies. llama.cpp computes with the rest, such as norms and routers, in F32 alone."""
    return axes > 1 and name.endswith(".weight") and not name.endswith(("_norm.weight", "ffn_gate_inp.weight"))


def preset_type(preset: str, name: str, traits: Traits, *, is_output: bool, has_imatrix: bool) -> str:
    """The type of a matrix, before any fallback. A tied embedding is the output."""
    usual = PRESETS[preset].usual
    if usual in ("F32", "F16", "BF16", "Q8_0"):
        return usual
    if is_output:
        return "Q6_K"
    if not name.startswith("blk."):
        return usual

    _, number, role, _ = name.split(".")
    layer, eighth = int(number), traits.layers // 8
    favoured = layer < eighth or layer >= 7 * traits.layers // 8 or (layer - eighth) % 3 == 2
    is_value, is_down = role in ("attn_v", "attn_qkv"), role.startswith("ffn_down")
    if traits.experts == 8 and (is_value or role == "attn_k"):
        return "Q8_0"
    if traits.experts == 8 and role == "attn_output" and usual == "Q4_K":
        return "Q5_K"
    if preset in ("Q4_K_M", "Q5_K_M") and (is_value or is_down) and favoured:
        return "Q6_K"
    if preset == "Q4_K_S" and ((is_value and layer < 4) or (is_down and layer < eighth)):
        return "Q5_K"
    if usual == "Q4_K" and is_value and traits.is_70b:
        return "Q5_K"
    if preset in ("Q4_0", "Q5_0") and is_down and layer < eighth and has_imatrix:
        return preset.replace("_0", "_1")
    return usual
