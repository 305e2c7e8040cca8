import subprocess

import gguf
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.model import Model, Origin
from convlib.passes.quantize.mlx_importance import importance
from convlib.tasks import convert
from convlib.tensor.base import Tensor
from convlib.tensor.mlx_encoding import mlx_encoding
from tests.support.imatrices import random_sums, save_imatrix, save_legacy_imatrix
from tests.support.mlx_weights import assert_same_bits, from_mlx, our_parts
from tests.support.models import llama_config, llama_shapes, load_weights, make_llama
from tests.support.oracles import need_llama

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)


def modules(**changes):
    shapes = llama_shapes(llama_config(**changes))
    return {name.removesuffix(".weight"): shape for name, shape in shapes.items() if len(shape) == 2}


def entries_for(shapes):
    """What llama-imatrix would measure, under gguf-py's names."""
    return random_sums({f"{NAMES.get_name(path)}.weight": shape for path, shape in shapes.items() if "layers" in path})


def find(tmp_path, shapes, entries, config=None, save=save_imatrix, only=None):
    weights = {path: Tensor(shape, "BF16") for path, shape in shapes.items()}
    model = Model(Origin("tiny"), config or {}, {f"{path}.weight": weight for path, weight in weights.items()}, {})
    chosen = {path: weights[path] for path in only or weights}
    found, notes = importance(model, save(tmp_path / "imatrix.gguf", entries), chosen)
    return {path: tensor.numpy() for path, tensor in found.items()}, notes


def means(entries, name):
    sums, counts = entries[f"{name}.weight"]
    return np.squeeze(sums / counts)


@pytest.mark.parametrize(
    ("module", "entry"),
    [
        ("self_attn.k_proj", "attn_qkv"),
        ("self_attn.qkv_proj", "attn_q"),
        ("self_attn.o_proj", "attn_output"),
        ("self_attn.q_b_proj", "attn_q_b"),
        ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
        ("mlp.gate_up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
        ("mlp.gate", "ffn_gate_inp"),
        ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
        ("mixer.out_proj", "ssm_out"),
    ],
)
def test_a_module_takes_an_entry_with_its_input(tmp_path, module, entry):
    path = f"language_model.model.layers.0.{module}"
    entries = random_sums({f"blk.0.{entry}.weight": (8, 64), "blk.0.ffn_up_shexp.weight": (8, 64)})
    found, notes = find(tmp_path, {path: (8, 64)}, entries)
    assert (found[path] == means(entries, f"blk.0.{entry}")).all() and not notes


@pytest.mark.parametrize("save", [save_imatrix, save_legacy_imatrix])
@pytest.mark.parametrize("stack", ["mlp.switch_mlp", "block_sparse_moe.switch_mlp", "mlp.experts"])
def test_experts_keep_their_own_rows(tmp_path, stack, save):
    shapes = {f"model.layers.0.{stack}.up_proj": (3, 128, 64), f"model.layers.0.{stack}.down_proj": (3, 64, 128)}
    names = ["blk.0.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"]
    entries = random_sums(dict(zip(names, shapes.values(), strict=True)) | {"blk.0.attn_q.weight": (64, 64)})
    found, _ = find(tmp_path, shapes, entries, save=save)
    for path, name in zip(shapes, names, strict=True):
        sums, counts = entries[name]
        np.testing.assert_allclose(found[path], sums / (counts if save is save_imatrix else 7), rtol=1e-6)


@pytest.mark.parametrize(("tied", "head"), [(True, "model.embed_tokens"), (False, "lm_head")])
def test_the_last_block_stands_in_for_an_unmeasured_head(tmp_path, tied, head):
    shapes = modules(tie_word_embeddings=tied)
    entries = entries_for(shapes)
    found, notes = find(tmp_path, shapes, entries)
    assert (found[head] == means(entries, "blk.1.ffn_up")).all()
    assert ("model.embed_tokens" in found) == tied
    assert notes == [f"imatrix.gguf does not measure {head}, so blk.1.ffn_up.weight stands in for it."]


def test_a_measured_head_takes_its_own_entry(tmp_path):
    entries = entries_for(modules()) | random_sums({"output.weight": (320, 128)}, seed=1)
    found, notes = find(tmp_path, modules(), entries)
    assert (found["lm_head"] == means(entries, "output")).all() and not notes


def test_modules_without_an_entry_are_named(tmp_path):
    others = {"vision_tower.encoder.layers.1.self_attn.q_proj": (128, 128), "model.layers.0.novel": (64, 128)}
    found, notes = find(tmp_path, modules() | others, entries_for(modules()))
    assert not found.keys() & others.keys()
    assert all(path in notes[-1] for path in others)


def test_quantizing_one_layer_or_having_a_draft_layer_is_no_mismatch(tmp_path):
    only = ["model.layers.1.mlp.down_proj"]
    found, _ = find(tmp_path, modules(num_hidden_layers=3), entries_for(modules()), llama_config(), only=only)
    assert list(found) == only


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        (entries_for(modules(num_hidden_layers=3)), "covers 3 layers"),
        (entries_for(modules(num_hidden_layers=1)), "covers 1 layers"),
        (entries_for(modules(intermediate_size=256)), r"ffn_down.weight has the shape \[256\]"),
        (
            {name.replace("down", "down_exps"): entry for name, entry in entries_for(modules()).items()},
            "has blk.0.ffn_down_exps.weight",
        ),
    ],
)
def test_another_models_imatrix_is_refused(tmp_path, entries, reason):
    with pytest.raises(ConvlibError, match=f"made for another model: .*{reason}"):
        find(tmp_path, modules(), entries)


def test_a_file_from_llama_imatrix_guides_a_conversion(tmp_path):
    program = need_llama("llama-imatrix")
    weights = make_llama(tmp_path / "source")
    (model,) = convert(tmp_path / "source", "gguf", output=tmp_path / "gguf")[0].output.glob("*.gguf")
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog, 1234! " * 40)
    imatrix = tmp_path / "imatrix.gguf"
    command = [program, "-m", model, "-f", tmp_path / "text", "-o", imatrix, "-c", "32", "-t", "1", "--no-ppl"]
    subprocess.run(command, check=True, capture_output=True)
    convert(tmp_path / "source", bits=4, imatrix=imatrix, output=tmp_path / "mlx")
    stored = {tensor.name: np.array(tensor.data).ravel() for tensor in gguf.GGUFReader(imatrix).tensors}
    written = load_weights(tmp_path / "mlx")
    for path in (path for path in modules() if "layers" in path):
        name = f"{NAMES.get_name(path)}.weight"
        columns = stored[f"{name}.in_sum2"] / stored[f"{name}.counts"]
        expected = our_parts(weights[f"{path}.weight"], mlx_encoding(fit="search"), columns)
        assert_same_bits(from_mlx(written[f"{path}.weight"]), expected[0])
