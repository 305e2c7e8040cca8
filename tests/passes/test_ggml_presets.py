"""Each tensor's type under each preset, against `llama-quantize --dry-run` on generated files of many architectures."""

import re
import subprocess

import gguf
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.files import LocalFile
from convlib.formats.gguf import read_header, string
from convlib.passes.quantize.ggml import Quantizing, Traits, quantize
from convlib.passes.quantize.ggml_presets import ALIASES, LARGE_FORMS, PRESETS
from convlib.passes.quantize.rules import Rule
from tests.support.imatrices import finish, random_sums, save_imatrix
from tests.support.oracles import need_llama

LISTED = [name for name in PRESETS if name not in LARGE_FORMS]
# The presets that give different types to different roles.
MIXES = [name for name in LISTED if re.match(r"IQ|Q[2-4]_K|Q5_K_M|Q4_0|MXFP4", name)]
FEW = ["Q4_K_M", "Q4_K_S", "Q3_K_M", "Q3_K_L", "IQ3_XS", "IQ2_S", "MXFP4_MOE"]

ATTENTION = ["attn_q", "attn_k", "attn_v", "attn_output"]
LATENT = ["attn_q_a", "attn_kv_a_mqa", "attn_kv_b", "attn_k_b", "attn_output"]
MLP = ["ffn_gate", "ffn_up", "ffn_down"]
EXPERTS = ["ffn_gate_inp", *(f"{name}_exps" for name in MLP)]
SHARED = [f"{name}_shexp" for name in MLP]
DENSE = ATTENTION + MLP
HYBRID = [(ATTENTION if number % 3 == 1 else ["ssm_in", "ssm_conv1d"]) + MLP for number in range(26)]
UNUSUAL = [
    *("attn_norm", "ssm_conv1d_q", "shortconv.conv", "altup_router", "laurel_l", "attn_rel_b", "cross_attn_v"),
    *(f"time_mix_{name}" for name in ("first", "w0", "w2", "v1", "a2", "g1", "decay_w2", "lerp_fused", "key")),
]
UNUSUAL_ENDS = [
    *("per_layer_token_embd", "per_layer_model_proj", "position_embd", "token_types", "cls", "enc.blk.0.ffn_down"),
    *("v.position_embd", "v.sam.pos_embd", "v.sam.neck.0", "v.sam.net_2", "v.rel_pos_h", "v.patch_embd"),
    "mm.patch_merger",
]
# What llama.cpp insists on in one architecture or another, and the presets do not read.
OTHER_COUNTS = [
    *("context_length", "embedding_length", "feed_forward_length", "expert_feed_forward_length", "expert_shared_count"),
    *("vocab_size", "attention.q_lora_rank", "attention.kv_lora_rank"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"),
]


def model(architecture, layers, *, kv_heads=2, experts=0, ends=("token_embd", "output"), columns=256):
    """`layers` lists the weights of each layer. There are 8 heads."""
    names = [*ends, *(f"blk.{number}.{name}" for number, layer in enumerate(layers) for name in layer)]
    shapes = {f"{name}.weight": (2, 2, columns) if name.endswith(("_exps", "_b")) else (2, columns) for name in names}
    shapes |= {"blk.0.attn_q.bias": (2, columns), "blk.0.one_row.weight": (1, columns), "output_norm.weight": (8,)}
    return architecture, len(layers), kv_heads, experts, shapes


def save(folder, architecture, layers, kv_heads, experts, shapes):
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for key in OTHER_COUNTS:
        writer.add_uint32(f"{architecture}.{key}", 256)
    writer.add_block_count(layers)
    writer.add_head_count(8)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    for name, shape in reversed(shapes.items()):
        writer.add_tensor(name, np.zeros(shape, np.float16))
    finish(writer)
    save_imatrix(folder / "imatrix.gguf", random_sums(shapes))
    return read_header(LocalFile.open(folder / "model.gguf"))


def their_types(folder, preset, *flags):
    """Each tensor's type, and whether an imatrix is missing."""
    command = [need_llama("llama-quantize"), "--dry-run", *flags, "model.gguf", preset]
    log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, errors="replace").stderr
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log, re.MULTILINE)
    return {name: (new or old).upper() for name, old, new in rows}, "will require an imatrix" in log


def our_types(header, preset, **keys):
    result = quantize(header.tensors, Quantizing(quant=(preset,), **keys), Traits.from_metadata(header.metadata))
    return {name: tensor.type for name, tensor in result.tensors.items()}


MODELS = {
    "grouped heads": (model("llama", [DENSE] * 17), [*LISTED, *ALIASES]),
    "ungrouped heads, tied": (model("llama", [DENSE] * 9, kv_heads=4, ends=["token_embd"]), MIXES),
    "8 experts": (model("llama", [ATTENTION + EXPERTS] * 9, experts=8), [*MIXES, "Q6_K", "TQ1_0"]),
    "shared experts": (model("qwen2moe", [ATTENTION + EXPERTS + SHARED] * 17, kv_heads=8, experts=4), FEW),
    "latent": (model("deepseek2", [LATENT + MLP] * 2 + [LATENT + EXPERTS + SHARED] * 15, experts=16), FEW),
    "falcon": (model("falcon", [["attn_qkv", "attn_output", "ffn_up", "ffn_down"]] * 17), [*FEW, "Q2_K", "IQ3_M"]),
    "hybrid": (model("jamba", HYBRID, kv_heads=[2 if "attn_v" in layer else 0 for layer in HYBRID]), FEW),
    "unusual names": (model("llama", [DENSE + UNUSUAL] * 9, ends=["token_embd", "output", *UNUSUAL_ENDS]), FEW),
    "per-layer embeddings, tied": (model("llama", [DENSE], ends=["token_embd", UNUSUAL_ENDS[0]]), ["IQ2_S", "Q2_K"]),
    "rows of 96": (model("llama", [DENSE] * 9, columns=96), ["Q5_K_M", "Q2_K", "IQ3_XXS", "IQ1_S", "IQ4_XS", "TQ2_0"]),
    "70B": (model("llama", [["attn_v"]] * 80), ["Q4_K_M", "Q3_K_S", "Q2_K", "IQ3_S", "IQ2_S", "Q4_0"]),
    "65B": (model("llama", [["attn_v"]] * 80, kv_heads=8), ["Q3_K_S"]),
    **{f"deep {name}": (model(name, [["attn_v"]] * 80), ["Q3_K_S"]) for name in ("qwen2", "qwen3", "deci", "olmo")},
    "deep jais2": (model("jais2", [["attn_v"]] * 68), ["Q3_K_S"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_types_equal_llama_quantizes(tmp_path, name):
    description, presets = MODELS[name]
    header, imatrix = save(tmp_path, *description), tmp_path / "imatrix.gguf"
    for preset in presets:
        theirs, _ = their_types(tmp_path, preset, "--imatrix", imatrix)
        assert our_types(header, preset, imatrix=imatrix) == theirs, preset


def test_without_an_imatrix_a_preset_is_refused_at_once_or_equals_llama_quantizes(tmp_path):
    header = save(tmp_path, *model("llama", [DENSE] * 9))
    for preset in LISTED:
        theirs, needs_imatrix = their_types(tmp_path, preset)
        if needs_imatrix:
            with pytest.raises(ConvlibError, match=f"{preset} cannot be made without an importance matrix"):
                Quantizing(quant=("Q8_0", preset))
        else:
            assert our_types(header, preset) == theirs, preset


def test_every_preset_that_llama_quantize_lists_is_known_by_its_number():
    usage = subprocess.run([need_llama("llama-quantize"), "--help"], capture_output=True, text=True).stdout
    listed = {name: int(number) for number, name in re.findall(r"^ *(\d+) +or +(\w+)", usage, re.MULTILINE)}
    assert listed == {name: PRESETS[ALIASES.get(name, name)].file_type for name in (*LISTED, *ALIASES)}


@pytest.mark.parametrize("ends", [["token_embd"], ["token_embd", "output", "per_layer_token_embd"]])
def test_overrides_and_large_forms_equal_llama_quantizes(tmp_path, ends):
    header = save(tmp_path, *model("llama", [DENSE] * 9, ends=ends))
    embedding, output = ["--token-embedding-type", "q8_0"], ["--output-tensor-type", "q8_0"]
    for form, base in LARGE_FORMS.items():
        assert our_types(header, form) == their_types(tmp_path, base, *embedding, *output)[0]
    rules = (Rule.parse(r"re:blk\.[1-3]\.attn_[qk]=Q5_0"), Rule.parse("re:output|embd=Q4_1"))
    regexes = [word for rule in rules for word in ("--tensor-type", str(rule).removeprefix("re:"))]
    for flags, keys in [
        (["--pure"], {"pure": True}),
        (output, {"output_tensor_type": "Q8_0"}),
        (regexes, {"rules": rules}),
        ([*regexes, *output], {"rules": rules, "output_tensor_type": "Q8_0"}),
        ([*regexes, *embedding], {"rules": rules, "token_embedding_type": "Q8_0"}),
    ]:
        assert our_types(header, "Q3_K_M", **keys) == their_types(tmp_path, "Q3_K_M", *flags)[0], flags


@pytest.mark.parametrize(
    ("architecture", "types"),
    [
        ("llama", {"hc_attn_fn": "Q2_K", "attn_gate": "Q2_K", "conv_dw": "F16", "attn_qkv_gate": "Q4_K"}),
        ("glm5-next", {"hc_attn_fn": "F16", "indexer.attn_q_b": "F16", "attn_q_b": "Q8_0", "attn_gate": "Q2_K"}),
        ("muse-spark", {"ffn_latent_up": "Q8_0", "attn_gate": "Q8_0", "attn_q_b": "Q2_K"}),
        ("limite", {"attn_gate": "F16", "attn_ve_gate": "F16"}),
    ],
)
def test_architectures_newer_than_the_tested_llama_quantize_follow_its_source(tmp_path, architecture, types):
    found = our_types(save(tmp_path, *model(architecture, [types])), "Q2_K")
    assert {name: found[f"blk.0.{name}.weight"] for name in types} == types


@pytest.mark.parametrize(
    ("metadata", "message"),
    [({}, "no general.architecture"), ({"general.architecture": "a", "a.block_count": "3"}, "a.block_count is '3'")],
)
def test_metadata_of_no_model_is_refused(metadata, message):
    with pytest.raises(ConvlibError, match=message):
        Traits.from_metadata({key: string(value) for key, value in metadata.items()})
