"""The layout of a Llama layer, which most language models share: its modules, their shapes and their row order."""

from dataclasses import dataclass

from convlib.tensor.base import Shape, Tensor
from convlib.tensor.layout import swap_row_groups

NORMS = ("input_layernorm", "post_attention_layernorm")
ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
"""Qwen3 and Gemma 3 have these too."""
ROTATED = ATTENTION[:2]
"""The projections whose outputs get rotary embeddings."""


@dataclass(frozen=True)
class Widths:
    hidden: int
    inner: int
    """Of the MLP."""
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def queries(self) -> int:
        return self.heads * self.head_dim

    @property
    def keys(self) -> int:
        return self.kv_heads * self.head_dim


def layer_shapes(widths: Widths) -> dict[str, Shape]:
    """The shape of each module's weight, for NORMS, ATTENTION, MLP and HEAD_NORMS."""
    hidden, inner, queries, keys = widths.hidden, widths.inner, widths.queries, widths.keys
    attention = [(queries, hidden), (keys, hidden), (keys, hidden), (hidden, queries)]
    mlp = [(inner, hidden), (inner, hidden), (hidden, inner)]
    return {
        **dict.fromkeys(NORMS, (hidden,)),
        **dict(zip(ATTENTION, attention, strict=True)),
        **dict(zip(MLP, mlp, strict=True)),
        **dict.fromkeys(HEAD_NORMS, (widths.head_dim,)),
    }


def pair_neighbours(rows: Tensor, head_dim: int) -> Tensor:
    """The rows of a ROTATED weight or bias in the order of llama.cpp's `llama`.

    It rotates neighbouring rows of a head together, where transformers pairs the head's two halves.
    """
    return swap_row_groups(rows, (rows.shape[0] // head_dim, 2, head_dim // 2), (0, 2, 1))


def pair_halves(rows: Tensor, head_dim: int) -> Tensor:
    """The inverse of `pair_neighbours`."""
    return swap_row_groups(rows, (rows.shape[0] // head_dim, head_dim // 2, 2), (0, 2, 1))
