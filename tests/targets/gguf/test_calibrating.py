"""The whole round of docs/gguf-types.md: convert, measure with llama-imatrix, and convert again."""

import os

import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.imatrices import random_sums, save_imatrix
from tests.support.llama_cpp import only_file, read_gguf, run
from tests.support.models import llama_config, llama_shapes, random_weights, save_checkpoint, save_tokenizer


def make_mixtral(folder):
    config = llama_config(architectures=["MixtralForCausalLM"], model_type="mixtral", hidden_size=256)
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    shapes = {name: shape for name, shape in llama_shapes(config).items() if ".mlp." not in name}
    for block in (f"model.layers.{layer}.block_sparse_moe" for layer in range(2)):
        shapes[f"{block}.gate.weight"] = (4, 256)
        for name, shape in ("w1", (192, 256)), ("w2", (256, 192)), ("w3", (192, 256)):
            shapes |= {f"{block}.experts.{expert}.{name}.weight": shape for expert in range(4)}
    save_tokenizer(save_checkpoint(folder, random_weights(shapes), config))
    return folder


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_a_real_imatrix_gives_llama_quantizes_tensors(tmp_path, form):
    source, text, imatrix = make_mixtral(tmp_path / "source"), tmp_path / "text.txt", tmp_path / f"imatrix.{form}"
    plain = only_file(convert(source, "gguf", output=tmp_path / "plain")[0].output)
    text.write_text(" ".join(f"{number * 7919:x} dogs" for number in range(40)))
    run("llama-imatrix", "-m", plain, "-f", text, "-o", imatrix, "--output-format", form, "-c", "64", "-t", "1")
    run("llama-quantize", "--imatrix", imatrix, plain, tmp_path / "theirs.gguf", "Q4_K_M", "1")

    (result,) = convert(source, "gguf", output=tmp_path / "ours", quant="q4_k_m", imatrix=imatrix)
    (our_keys, our_tensors), (their_keys, their_tensors) = map(
        read_gguf, (only_file(result.output), tmp_path / "theirs.gguf")
    )
    assert our_tensors == their_tensors
    assert {key for key in their_keys if our_keys[key] != their_keys[key]} == {"quantize.imatrix.file"}
    assert os.fsencode(tmp_path / imatrix.name) not in only_file(result.output).read_bytes()


def test_a_damaged_imatrix_fails_the_build_in_one_line(tmp_path):
    entries = random_sums({f"blk.{layer}.attn_q.weight": (256, 256) for layer in range(2)})
    entries["blk.1.attn_q.weight"][0][0, 9] = float("nan")
    imatrix = save_imatrix(tmp_path / "imatrix.gguf", entries)
    with pytest.raises(ConvlibError, match=r"The imatrix imatrix.gguf has a negative, huge or NaN value in blk\.1"):
        convert(make_mixtral(tmp_path / "source"), "gguf", output=tmp_path / "out", quant="Q4_K_M", imatrix=imatrix)
    assert not list(tmp_path.glob("out/*.gguf"))
