"""Finding each MLX module's column importance in an imatrix, whose entries have llama.cpp's names.

An entry describes a weight's input. So weights with one input can stand in for each other, fused or not.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from convlib.errors import some
from convlib.model import Model
from convlib.model.config import setting, text_config
from convlib.model.names import in_layer, in_other_tower, is_embedding, is_head
from convlib.model.tying import is_tied
from convlib.sources.imatrix import Imatrix, read_imatrix
from convlib.tensor.base import Tensor

_ATTENTION = r"(?:self_attn|self_attention|attention|attn|mixer)\."
_MLP = r"(?:mlp|feed_forward|ffn|block_sparse_moe|moe|mixer)\."
_SHARED = r"(?:.*\.)?shared_(?:experts?|mlp)\."
_UP = r"(?:(?:gate|up|gate_up)_proj|fc1|c_fc|w1|w3|dense_h_to_4h|input_linear)"
_DOWN = r"(?:down_proj|fc2|c_proj|w2|dense_4h_to_h|output_linear)"
_ATTENTION_INPUT = ("attn_q", "attn_qkv", "attn_k", "attn_v")
# From a module's path within its block to the entries that measure its input.
MATRICES = {
    _ATTENTION + r"(?:[qkv]_proj|qkv_proj|w[qkv]|[wW]qkv|W_pack|query_key_value|c_attn)": _ATTENTION_INPUT,
    _ATTENTION + r"(?:q_a_proj|kv_a_proj_with_mqa)": ("attn_kv_a_mqa", "attn_q_a"),
    _ATTENTION + r"q_b_proj": ("attn_q_b",),
    _ATTENTION + r"kv_b_proj": ("attn_kv_b",),
    r"mixer\.in_proj": ("ssm_in",),
    r"mixer\.out_proj": ("ssm_out", "attn_output"),
    _ATTENTION + r"(?:o_proj|out_proj|wo|dense|c_proj)": ("attn_output",),
    # Its out_proj is left out, since llama.cpp's converter may reorder that weight's columns.
    r"linear_attn\.in_proj\w*": ("attn_qkv", "ssm_in"),
    _MLP + r"(?:gate|router)": ("ffn_gate_inp",),
    _MLP + _UP: ("ffn_up", "ffn_gate"),
    _MLP + _DOWN: ("ffn_down",),
    _SHARED + _UP: ("ffn_up_shexp", "ffn_gate_shexp"),
    _SHARED + _DOWN: ("ffn_down_shexp",),
}
EXPERTS = {
    r".*\." + _UP: ("ffn_up_exps", "ffn_gate_exps", "ffn_gate_up_exps"),
    r".*\." + _DOWN: ("ffn_down_exps",),
}
# llama-imatrix leaves out the output head. Its input is the residual stream, which these read just before it.
HEAD_STAND_INS = ("ffn_up", "ffn_gate_inp", "ffn_up_shexp", *_ATTENTION_INPUT, "ssm_in")


def importance(model: Model, imatrix: Path, weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """The importance of each module that the imatrix can speak for, and notes on the rest."""
    measured = read_imatrix(imatrix)
    layers = _layer_count(model)
    # Any weight of each layer would do: this compares the layers alone.
    in_layers = [f"blk.{layer}.{role}.weight" for layer in range(layers) for role in HEAD_STAND_INS]
    measured.check_covers(in_layers)
    head_entries = ["output.weight", "token_embd.weight", *in_layers[-len(HEAD_STAND_INS) :]]
    tied = is_tied(model)
    found: dict[str, Tensor] = {}
    unmeasured, notes = [], []
    for path, weight in weights.items():
        embeds = is_embedding(f"{path}.weight")
        predicts = is_head(f"{path}.weight") or (tied and embeds)
        # An imatrix covers the language model alone.
        if in_other_tower(path):
            names = []
        elif predicts:
            names = head_entries
        else:
            names = _entry_names(path, weight)
        name = next((name for name in names if name in measured.importance), None)
        if name and (tensor := measured.for_weight(name, weight.shape)):
            found[path] = tensor
            if predicts and name.startswith("blk."):
                notes.append(f"{measured.name} does not measure {path}, so {name} stands in for it.")
        elif not embeds:
            _check_kind(measured, names)
            unmeasured.append(path)
    if unmeasured:
        notes.append(f"Searched with equal importance, for want of an entry in {measured.name}: {some(unmeasured)}.")
    return found, notes


def _entry_names(path: str, weight: Tensor) -> list[str]:
    if not (place := in_layer(path)):
        return []
    table = EXPERTS if len(weight.shape) == 3 else MATRICES
    roles = next((roles for pattern, roles in table.items() if re.fullmatch(pattern, place.rest)), ())
    return [f"blk.{place.number}.{role}.weight" for role in roles]


def _check_kind(measured: Imatrix, absent: list[str]) -> None:
    """A dense model and a mixture of experts can agree in every width that they share."""
    for name in absent:
        other = name.replace("_exps", "") if "_exps" in name else name.replace(".weight", "_exps.weight")
        if other in measured.importance:
            raise measured.mismatch(f"it has {other}, and the model has {name}")


def _layer_count(model: Model) -> int:
    places = (in_layer(name) for name in model.tensors if not in_other_tower(name))
    stored = len({place.number for place in places if place})
    # Layers past the config's count predict further tokens, and llama.cpp does not run them.
    return min(stored, setting(text_config(model.config), "num_hidden_layers", int, stored))
