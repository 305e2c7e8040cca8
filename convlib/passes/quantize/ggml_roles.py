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
    _norm\.weight | ffn_gate_(inp|tid2eid)\.weight | engram_gate\.weight | indexer\.[qk]_proj\.weight
    | altup | laurel | per_layer_model_proj  # Gemma 3n's small matrices
    | ^(position_embd|token_types)\.weight$ | attn_rel_b\.weight  # tables of positions
    | ssm_conv1d | shortconv\.conv\.weight | conv2d_spatial\.weight | conv_dw
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight  # RWKV's small matrices
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)  # in vision towers
    | ^a\.conv1d\. | ^a\.gen\.wav\.quant\. | a\.rvq\.codebook | mm\.a\.code_embd  # in audio towers
    """,
    re.VERBOSE,
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"_(conv|clip|res_query)\.weight|attn_rel_bias\.weight|\.loop_"
_NEVER_QUANTIZED_IN = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}
# Small matrices that every mix leaves in Q8_0.
_SENSITIVE_IN = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\.weight"}
# A part of a name, and its role. Fused and latent projections hold the values too.
_ROLES = {
    "attn_qkv.weight": "attn_v",
    "attn_qkv_gate.weight": "attn_v",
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


def is_matrix(name: str, shape: Shape, architecture: str) -> bool:
    """Whether a preset applies. llama.cpp computes with the rest, such as norms and routers, in floats alone."""
    is_exempt = _NEVER_QUANTIZED.search(name) or _is_listed(_NEVER_QUANTIZED_IN, architecture, name)
    return math.prod(shape[:-1]) > 1 and name.endswith("weight") and not is_exempt


def _is_listed(patterns: Mapping[str, str], architecture: str, name: str) -> bool:
    return architecture in patterns and bool(re.search(patterns[architecture], name))


def layer_of(name: str) -> int | None:
    match = re.match(r"blk\.(\d+)", name)
    return int(match[1]) if match else None


def places(shapes: Mapping[str, Shape], architecture: str) -> dict[str, Place]:
    """The place of each matrix among all of a model's tensors. A tied embedding has the role of the output."""
    roles = {name: _role(name, architecture, is_tied=OUTPUT not in shapes) for name in shapes}
    peers = Counter(roles.values())
    seen: Counter[str] = Counter()
    found = {}
    for name in sorted(shapes, key=loading_order):
        if is_matrix(name, shapes[name], architecture):
            role = roles[name]
            found[name] = Place(role, seen[role], peers[role], layer_of(name))
            seen[role] += 1
    return found


def _role(name: str, architecture: str, is_tied: bool) -> str:
    if name in EMBEDDINGS:
        return "output" if is_tied else "token_embd"
    if name == OUTPUT:
        return "output"
    if _is_listed(_SENSITIVE_IN, architecture, name):
        return "sensitive"
    return next((role for part, role in _ROLES.items() if part in name), "other")


def loading_order(name: str) -> tuple[int, str]:
    """The key that llama.cpp sorts a model's tensors by."""
    layer = layer_of(name)
    return -1 if layer is None else layer, name
