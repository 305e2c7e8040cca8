"""What llama-quantize reads from a tensor's name, in any architecture: whether it is quantized, and its role."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from convlib.tensor.base import Shape

OUTPUT = "output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")

_NEVER_QUANTIZED = re.compile(
    r"""
    _norm\.weight | ffn_gate_inp\.weight
    | altup | laurel | per_layer_model_proj  # Gemma 3n's small matrices
    | ^(position_embd|token_types)\.weight$ | attn_rel_b\.weight  # tables of positions
    | ssm_conv1d | shortconv\.conv\.weight
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight  # RWKV's small matrices
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)  # in vision towers
    """,
    re.VERBOSE,
)
# A part of a name, and its role. Fused and latent projections hold the values too.
_ROLES = {
    "attn_qkv.weight": "attn_v",
    "attn_kv_b.weight": "attn_v",
    "attn_v.weight": "attn_v",
    "attn_k.weight": "attn_k",
    "attn_q.weight": "attn_q",
    "attn_output.weight": "attn_output",
    "ffn_up": "ffn_up",
    "ffn_gate": "ffn_gate",
    "ffn_down": "ffn_down",
}


class Place(NamedTuple):
    """Where a matrix stands among those of its role."""

    role: str
    rank: int
    """How many come before it. In a hybrid, or beside shared experts, that is not its layer."""
    peers: int
    layer: int | None


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether a preset applies. llama.cpp computes with the rest, such as norms and routers, in floats alone."""
    return math.prod(shape[:-1]) > 1 and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def layer_of(name: str) -> int | None:
    match = re.match(r"blk\.(\d+)", name)
    return int(match[1]) if match else None


def places(shapes: Mapping[str, Shape]) -> dict[str, Place]:
    """The place of each matrix among all of a model's tensors. A tied embedding has the role of the output."""
    roles = {name: _role(name, is_tied=OUTPUT not in shapes) for name in shapes}
    peers = Counter(roles.values())
    seen: Counter[str] = Counter()
    found = {}
    for name in sorted(shapes, key=loading_order):
        if is_matrix(name, shapes[name]):
            role = roles[name]
            found[name] = Place(role, seen[role], peers[role], layer_of(name))
            seen[role] += 1
    return found


def _role(name: str, is_tied: bool) -> str:
    if name in EMBEDDINGS:
        return "output" if is_tied else "token_embd"
    if name == OUTPUT:
        return "output"
    return next((role for part, role in _ROLES.items() if part in name), "other")


def loading_order(name: str) -> tuple[int, str]:
    """The key that llama.cpp sorts a model's tensors by."""
    layer = layer_of(name)
    return -1 if layer is None else layer, name
