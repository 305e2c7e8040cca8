"""Bytes, fallbacks and importance against llama-quantize, which needs only a model's dimensions and some rows."""

import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.formats.gguf import plain
from convlib.passes.quantize.ggml import Quantizing, Traits, quantize, variants
from convlib.passes.quantize.ggml_presets import LARGE_FORMS, PRESETS
from convlib.passes.quantize.rules import Rule
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.stored import constant
from tests.support.imatrices import finish, random_sums, save_imatrix, save_legacy_imatrix
from tests.support.libggml import ggml_encode, random_mxfp4
from tests.support.models import BF16, random_weights
from tests.support.oracles import need_llama

LLAMA = Traits("llama", layers=11, heads=8, kv_heads=2)
MIXTRAL = Traits("llama", layers=9, heads=8, kv_heads=2, experts=8)
# The presets whose bytes equal llama-quantize's.
EXACT = [name for name in PRESETS if name not in (*FLOATS, *LARGE_FORMS) and not name.startswith(("IQ1", "IQ2", "IQ3"))]
UNGUIDED = [name for name in EXACT if not PRESETS[name].needs_imatrix]


def make_weights(traits, hidden=256, inner=512, tied=False):
    attention = ["attn_qkv"] if traits.architecture == "phi3" else ["attn_q", "attn_k", "attn_v"]
    experts, suffix = ((traits.experts,), "_exps") if traits.experts else ((), "")
    layer = {f"{role}.weight": (2, hidden) for role in (*attention, "attn_output")}
    layer |= {"attn_norm.weight": (hidden,), f"ffn_up{suffix}.weight": (*experts, 2, hidden)}
    layer |= {f"ffn_down{suffix}.weight": (*experts, 2, inner)}
    if experts:
        layer |= {"ffn_gate_inp.weight": (*experts, hidden), "ffn_up_exps.bias": (*experts, hidden)}
    shapes = {"token_embd.weight": (3, hidden)} | ({} if tied else {"output.weight": (3, hidden)})
    shapes |= {f"blk.{number}.{name}": shape for number in range(traits.layers) for name, shape in layer.items()}
    return random_weights(shapes, BF16)


def measured(weights):
    names = [name for name in weights if name.startswith("blk.") and not name.endswith(("norm.weight", "bias"))]
    return random_sums({name: weights[name].shape for name in names})


def ours(weights, traits=LLAMA, rules=(), source_names=None, **keys):
    options = Quantizing(rules=tuple(map(Rule.parse, rules)), **keys)
    return quantize({name: constant(array) for name, array in weights.items()}, options, traits, source_names or {})


def types_of(result):
    return {name: tensor.type for name, tensor in result.tensors.items()}


def save_f32(path, weights, traits):
    writer = gguf.GGUFWriter(path, traits.architecture)
    writer.add_block_count(traits.layers)
    writer.add_context_length(128)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(traits.heads)
    writer.add_head_count_kv(traits.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    if traits.experts:
        writer.add_expert_count(traits.experts)
        writer.add_expert_used_count(2)
    for name, array in weights.items():
        writer.add_tensor(name, array.astype(np.float32))
    finish(writer)


def assert_as_llama_quantize(folder, weights, traits, presets, imatrix=None, rules=(), flags=()):
    save_f32(folder / "f32.gguf", weights, traits)
    flags = [*flags, "--imatrix", imatrix.name] if imatrix else flags
    for preset in presets:
        command = [need_llama("llama-quantize"), *flags, "f32.gguf", f"{preset}.gguf", preset, "1"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        theirs = gguf.GGUFReader(folder / f"{preset}.gguf")
        # In F32, as llama-quantize gets them, which also spares a second compilation of each kernel.
        widened = {name: array.astype(np.float32) for name, array in weights.items()}
        result = ours(widened, traits, rules, quant=(preset,), imatrix=imatrix)
        assert types_of(result) == {tensor.name: tensor.tensor_type.name for tensor in theirs.tensors}, preset
        for tensor in theirs.tensors:
            assert result.tensors[tensor.name].data.numpy().tobytes() == tensor.data.tobytes(), (preset, tensor.name)
        added = ("quantize.", "general.file_type", "general.quantization_version")
        fields = {key: field for key, field in theirs.fields.items() if key.startswith(added)}
        assert {key: value.decode() for key, value in result.metadata.items()} == {
            key: field.contents() for key, field in fields.items()
        }


@pytest.mark.parametrize(
    ("traits", "sizes", "presets"),
    [
        pytest.param(LLAMA, {}, [*UNGUIDED, *FLOATS], id="dense"),
        pytest.param(LLAMA, {"hidden": 96, "tied": True}, ["Q4_K_M", "Q3_K_M", "IQ4_XS", "TQ1_0"], id="rows of 96"),
        pytest.param(LLAMA, {"inner": 40}, ["Q4_K_M", "Q6_K"], id="rows of 40"),
        pytest.param(MIXTRAL, {}, ["Q4_K_M", "Q2_K", "IQ4_XS", "MXFP4_MOE"], id="8 experts"),
    ],
)
def test_presets_equal_llama_quantize(tmp_path, traits, sizes, presets):
    assert_as_llama_quantize(tmp_path, make_weights(traits, **sizes), traits, presets)


def test_every_preset_under_an_imatrix_equals_llama_quantize(tmp_path):
    weights = make_weights(LLAMA, inner=96)
    entries = measured(weights) | random_sums({"output.weight": weights["output.weight"].shape})
    # llama-quantize has no fallback for Q1_0.
    presets = [name for name in EXACT if name != "Q1_0"]
    assert_as_llama_quantize(tmp_path, weights, LLAMA, presets, save_imatrix(tmp_path / "imatrix.gguf", entries))


@pytest.mark.parametrize("save", [save_imatrix, save_legacy_imatrix])
def test_experts_under_a_partial_imatrix_equal_llama_quantize(tmp_path, save):
    weights = make_weights(MIXTRAL)
    entries = measured(weights)
    del entries["blk.2.attn_q.weight"]
    entries["blk.3.ffn_up_exps.weight"][1][5] = 0
    imatrix = save(tmp_path / "imatrix.dat", entries)
    assert_as_llama_quantize(tmp_path, weights, MIXTRAL, ["Q4_K_M", "Q4_0"], imatrix)
    assert ours(weights, MIXTRAL, quant=("Q4_0",), imatrix=imatrix).notes == [
        "Quantized without importance, as imatrix.dat lacks them: attn_q (layer 2)."
    ]


def test_rules_equal_llama_quantizes_overrides(tmp_path):
    rules = ["ffn_down=q5_k", "blk.1.attn_q=Q4_1", "attn_q=F16", "token_embd=Q8_0"]
    overrides = ["ffn_down=q5_k", r"blk\.1\.attn_q=q4_1", "attn_q=f16", "token_embd=q8_0"]
    flags = [word for override in overrides for word in ("--tensor-type", override)]
    assert_as_llama_quantize(tmp_path, make_weights(LLAMA, inner=96), LLAMA, ["Q4_K_M"], rules=rules, flags=flags)


def test_a_rule_changes_only_what_it_matches_under_either_name():
    weights = make_weights(LLAMA, tied=True)
    source_names = {f"blk.{n}.attn_v.weight": [f"model.layers.{n}.self_attn.v_proj.weight"] for n in range(11)}
    rules = ["layers.1.*.v_proj=keep", {"pattern": "lm_head", "type": "Q8_0"}]
    before = ours(weights, quant=("Q4_K_M",)).tensors
    after = ours(weights, LLAMA, rules, source_names, quant=("Q4_K_M",)).tensors
    changed = {name: tensor.type for name, tensor in after.items() if tensor.data.formula != before[name].data.formula}
    assert changed == {"blk.1.attn_v.weight": "BF16", "token_embd.weight": "Q8_0"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("attn_vv=Q8_0", "matches nothing"),
        ("attn_norm=Q8_0", "matches nothing that can be quantized"),
        ("attn_v=Q4_K_M", "Did you mean 'Q4_K'"),
        ("attn_v=Q8_0/Q4_0", "must name one type"),
        ("attn_v=bits:4", "Unknown setting"),
        ("attn_v=IQ2_XS", "IQ2_XS cannot be made without an importance matrix"),
        ("re:attn_(v=Q8_0", "no regular expression"),
    ],
)
def test_bad_rules_are_refused(rule, message):
    with pytest.raises(ConvlibError, match=message):
        ours(make_weights(LLAMA), rules=[rule], quant=("Q4_K_M",))


def test_notes_name_every_fallback():
    assert ours(make_weights(LLAMA, inner=96), quant=("Q4_K_M",)).notes == [
        "Q8_0 in place of Q6_K, as rows of 96 do not divide by 256: ffn_down (layers 0, 3, 6, 9-10).",
        "Q5_0 in place of Q4_K, as rows of 96 do not divide by 256: ffn_down (layers 1-2, 4-5, 7-8).",
    ]
    assert ours(make_weights(LLAMA), quant=("Q4_K_M",)).notes == []


@pytest.mark.parametrize(("dtype", "type"), [(None, "F16"), ("bfloat16", "BF16")])
def test_rows_that_llama_quantize_fails_on_stay_float(dtype, type):
    result = ours(make_weights(LLAMA, inner=40), quant=("Q8_0",), dtype=dtype)
    assert result.tensors["blk.4.ffn_down.weight"].type == type
    assert result.notes == [f"{type} in place of Q8_0, as rows of 40 do not divide by 32: ffn_down (layers 0-10)."]


@pytest.mark.parametrize(("dtype", "type", "file_type"), [(None, "BF16", 32), ("float16", "F16", 1)])
def test_without_quant_the_matrices_stay_float(dtype, type, file_type):
    result = ours(make_weights(MIXTRAL), MIXTRAL, dtype=dtype)
    in_f32 = {name.split(".", 2)[2] for name, found in types_of(result).items() if found != type}
    assert in_f32 == {"attn_norm.weight", "ffn_gate_inp.weight", "ffn_up_exps.bias"}
    assert result.metadata["general.file_type"].decode() == file_type


@pytest.mark.parametrize("save", [save_imatrix, save_legacy_imatrix])
@pytest.mark.parametrize(
    ("other", "sizes", "reason"),
    [
        (LLAMA, {"inner": 768}, r"its blk.0.ffn_down.weight has the shape \[768\], not \[512\]"),
        (Traits("llama", 12, 8, 2), {}, "it covers 12 layers, and the model has 11"),
        (Traits("llama", 4, 8, 2), {}, "it covers 4 layers, and the model has 11"),
        (Traits("phi3", 11, 8, 2), {}, "this one has no blk.0.attn_qkv.weight"),
    ],
)
def test_another_models_imatrix_is_refused(tmp_path, save, other, sizes, reason):
    imatrix = save(tmp_path / "other.dat", measured(make_weights(other, **sizes)))
    with pytest.raises(ConvlibError, match=f"other.dat was made for another model: {reason}"):
        ours(make_weights(LLAMA), quant=("Q4_K_M",), imatrix=imatrix)


def test_q8_0_does_not_depend_on_the_imatrix_and_says_so(tmp_path):
    weights = make_weights(LLAMA)
    result = ours(weights, quant=("Q8_0",), imatrix=save_imatrix(tmp_path / "imatrix.gguf", measured(weights)))
    assert not any(tensor.data.leaves for tensor in result.tensors.values())
    assert "imatrix.gguf changes nothing here" in result.notes[0]


def test_an_imatrix_with_nothing_to_quantize_is_refused():
    with pytest.raises(ConvlibError, match="nothing is quantized"):
        Quantizing(imatrix=Path("imatrix.gguf"))


@pytest.mark.parametrize(
    ("preset", "attention", "file_type"), [("MXFP4_MOE", "Q8_0", 38), ("BF16", "BF16", 38), ("Q4_K_M", "Q4_K", 15)]
)
def test_mxfp4_experts_stay_so_unless_a_rule_says_otherwise(preset, attention, file_type):
    experts, values = random_mxfp4((4, 2, 256))
    weights = dict.fromkeys(["blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"], experts)
    weights["blk.0.attn_q.weight"] = random_mxfp4((2, 256))[0]
    options = Quantizing(quant=(preset,), rules=(Rule.parse("ffn_down_exps=Q8_0"),))
    result = quantize(weights, options, Traits("gpt-oss", 1, 8, 2, experts=4), {})
    assert list(types_of(result).values()) == ["MXFP4", "Q8_0", attention]
    assert result.metadata["general.file_type"].decode() == file_type
    blocks = result.tensors["blk.0.ffn_down_exps.weight"].data.numpy()
    assert blocks.tobytes() == ggml_encode(values.reshape(8, 256), "Q8_0").tobytes()


def test_mxfp4_experts_leave_their_codes_only_for_a_smaller_type():
    weights = {
        f"blk.0.ffn_{role}_exps.weight": random_mxfp4((4, 2, size))[0] for role, size in [("up", 256), ("gate", 96)]
    }
    result = quantize(weights, Quantizing(quant=("Q2_K",)), Traits("gpt-oss", 1, 8, 2, experts=4))
    assert list(types_of(result).values()) == ["Q2_K", "MXFP4"]


@pytest.mark.parametrize(("preset", "type"), [("IQ2_XS", "IQ2_XS"), ("Q2_K_S", "Q2_K")])
def test_a_weight_that_needs_importance_and_has_none_is_refused(tmp_path, preset, type):
    weights = make_weights(LLAMA)
    entries = measured(weights)
    del entries["blk.2.attn_q.weight"]
    imatrix = save_imatrix(tmp_path / "i.gguf", entries)
    with pytest.raises(ConvlibError, match=rf"{type} needs importance, and i.gguf lacks it for attn_q \(layer 2\)"):
        ours(weights, quant=(preset,), imatrix=imatrix)
    mended = ours(weights, rules=["blk.2.attn_q=Q4_K"], quant=(preset,), imatrix=imatrix)
    assert types_of(mended)["blk.2.attn_q.weight"] == "Q4_K"


def test_an_imatrix_need_not_cover_the_layers_for_drafting(tmp_path):
    imatrix = save_imatrix(tmp_path / "i.gguf", measured(make_weights(replace(LLAMA, layers=10))))
    (note,) = ours(make_weights(LLAMA), replace(LLAMA, draft_layers=1), quant=("Q4_0",), imatrix=imatrix).notes
    assert "as i.gguf lacks them: attn_q (layer 10)" in note


def test_stored_tensors_keep_their_bytes_unless_their_type_changes():
    weights = {name: constant(array) for name, array in make_weights(LLAMA).items()}
    stored = quantize(weights, Quantizing(quant=("Q4_K_M",)), LLAMA).tensors
    stored["blk.0.attn_norm.weight"] = plain(weights["blk.0.attn_norm.weight"])
    stored["blk.0.routes.weight"] = plain(constant(np.zeros((4, 256), np.int32)))
    assert quantize(stored, Quantizing(), LLAMA).tensors == stored
    again = quantize(stored, Quantizing(quant=("Q4_K_S",)), LLAMA).tensors
    changed = {name for name in stored if again[name] is not stored[name]}
    assert changed == {name for name in stored if again[name].type != stored[name].type}
    assert {name.split(".")[2] for name in changed} == {"attn_v", "ffn_down"}


def test_each_preset_is_one_variant():
    found = variants(Quantizing(quant=("Q4_K", "Q8_0", "Q4_K_M")))
    assert {name: options.quant for name, options in found.items()} == {"q4_k_m": ("Q4_K_M",), "q8_0": ("Q8_0",)}
    assert variants(Quantizing()) == {"": Quantizing()}
