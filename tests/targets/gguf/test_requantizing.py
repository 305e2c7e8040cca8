"""GGUF to GGUF, against llama-quantize."""

import json
import shutil

import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.formats.gguf import string, u32
from convlib.tasks import convert
from tests.support import llama_cpp
from tests.support.adapters import PREFIX, lora_pairs, save_adapter
from tests.support.gguf_sources import WIDE, decoded, edited, header_of, llama_gguf, to_gguf
from tests.support.imatrices import random_sums, save_imatrix
from tests.support.llama_cpp import read_gguf
from tests.support.models import llama_config, llama_shapes, make_llama


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return llama_gguf(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def mamba(llama):
    """An architecture that convlib neither writes nor restores, with tensors that are never quantized."""
    random, header = np.random.default_rng(0), header_of(llama)
    sizes = {"context_length": 64, "embedding_length": 256, "block_count": 11, "ssm.conv_kernel": 4}
    sizes |= {"ssm.inner_size": 512, "ssm.state_size": 16, "ssm.time_step_rank": 32}
    keys = {key: None for key in header.metadata if key.startswith("llama.")}
    keys |= {f"mamba.{key}": u32(size) for key, size in sizes.items()}
    keys["mamba.attention.layer_norm_rms_epsilon"] = header.metadata["llama.attention.layer_norm_rms_epsilon"]
    shapes = {"ssm_out.weight": (8, 512), "ssm_dt.weight": (8, 32), "ssm_conv1d.weight": (8, 256), "ssm_a": (8, 256)}
    tensors = {name: None for name in header.tensors if name.startswith("blk.")}
    for layer in range(11):
        tensors |= {f"blk.{layer}.{name}": random.normal(size=shape).astype("f2") for name, shape in shapes.items()}
    return edited(llama, llama.parents[1] / "Mamba-f16.gguf", keys | {"general.architecture": string("mamba")}, tensors)


def by_llama_quantize(source, output, quant, *flags):
    llama_cpp.run("llama-quantize", "--allow-requantize", *flags, source, output, quant, 1)
    return output


@pytest.mark.parametrize("chain", [("Q8_0", "Q4_K_M", "Q4_K_S", "F16"), ("Q5_K_M", "Q5_0"), ("IQ4_XS", "Q3_K_M")])
@pytest.mark.parametrize("model", ["llama", "mamba"])
def test_the_whole_file_equals_llama_quantizes_from_floats_and_from_blocks(request, tmp_path, model, chain):
    source = request.getfixturevalue(model)
    name = source.name.partition("-")[0]
    for quant in chain:
        ours = to_gguf(source, tmp_path / quant, quant=quant)
        source = by_llama_quantize(source, tmp_path / f"{name}-{quant}.gguf", quant)
        assert ours.name == source.name
        assert read_gguf(ours) == read_gguf(source)
        assert ours.read_bytes() == source.read_bytes()


def test_an_imatrix_guides_it_and_replaces_the_old_ones_keys(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = {name: it.shape for name, it in header_of(llama).tensors.items() if "blk" in name and len(it.shape) == 2}
    save_imatrix(tmp_path / "imatrix.gguf", random_sums(shapes))
    source = edited(llama, tmp_path / "x.gguf", {"quantize.imatrix.dataset": string("old")})
    ours = to_gguf(source, tmp_path / "out", quant="Q4_K_M", imatrix="imatrix.gguf")
    assert read_gguf(ours) == read_gguf(
        by_llama_quantize(source, tmp_path / "y", "Q4_K_M", "--imatrix", "imatrix.gguf")
    )


def test_without_quant_a_file_is_only_split_and_llama_cpp_joins_it_again(mamba, tmp_path):
    convert(mamba, "gguf", output=tmp_path / "out", shard_size="300K")
    first, *others = sorted((tmp_path / "out").glob("*.gguf"))
    assert first.name == f"Mamba-f16-00001-of-{len(others) + 1:05d}.gguf"
    llama_cpp.run("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    (keys, tensors), (source_keys, source_tensors) = read_gguf(tmp_path / "merged.gguf"), read_gguf(mamba)
    assert tensors == source_tensors and source_keys.items() <= keys.items()


def test_only_the_gguf_target_without_adapters_takes_any_architecture(mamba, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(llama_config())))
    for target, keys in (("gguf", {"adapters": [adapter]}), ("mlx", {}), ("safetensors", {})):
        with pytest.raises(ConvlibError, match=r"Mamba-f16\.gguf is a 'mamba' model"):
            convert(mamba, target, output=tmp_path / "out", **keys)


def test_an_adapter_gives_the_tensors_of_a_merge_into_the_original(llama, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(llama_config(**WIDE))))
    keys = {"adapters": [adapter], "quant": "Q6_K"}
    ours, theirs = to_gguf(llama, tmp_path / "a", **keys), to_gguf(llama.parents[1] / "Tiny", tmp_path / "b", **keys)
    assert read_gguf(ours) == read_gguf(theirs)


def test_an_adapter_changes_only_its_own_tensors_and_keys_and_types_stay(tmp_path):
    source = edited(llama_gguf(tmp_path, "Q8_0", tie_word_embeddings=True), tmp_path / "x.gguf", {"mine": u32(7)})
    pairs = lora_pairs({"model.layers.1.self_attn.k_proj.weight": (128, 256), "lm_proj.weight": (320, 256)})
    pairs = {name.replace(f"{PREFIX}lm_proj", f"{PREFIX}lm_head"): values for name, values in pairs.items()}
    adapter = save_adapter(tmp_path / "adapter", pairs)
    (adapter / "chat_template.jinja").write_text("new")
    merged = to_gguf(source, tmp_path / "out", adapters=[adapter])

    (keys, tensors), (source_keys, source_tensors) = read_gguf(merged), read_gguf(source)
    assert keys == source_keys | {"tokenizer.chat_template": string("new")}
    changed = {name: entry[0] for name, entry in tensors.items() if entry != source_tensors.get(name)}
    assert changed == {"blk.1.attn_k.weight": "Q8_0", "output.weight": "Q8_0"}
    change = 3 * pairs[f"{PREFIX}lm_head.lora_B.weight"] @ pairs[f"{PREFIX}lm_head.lora_A.weight"]
    found = decoded(merged)["output.weight"] - decoded(source)["token_embd.weight"]
    assert np.linalg.norm(found - change) < 0.05 * np.linalg.norm(change)


def test_an_adapters_rope_replaces_all_of_the_files(llama, tmp_path):
    source = edited(llama, tmp_path / "x.gguf", tensors={"rope_freqs.weight": np.linspace(1, 4, 32, dtype=np.float32)})
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(llama_config(**WIDE))))
    scaling = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 512}
    (adapter / "config.json").write_text(json.dumps(llama_config(**WIDE, rope_scaling=scaling)))
    ours = to_gguf(source, tmp_path / "a", adapters=[adapter])
    assert read_gguf(ours) == read_gguf(to_gguf(llama.parents[1] / "Tiny", tmp_path / "b", adapters=[adapter]))


def test_other_quants_stay_in_the_folder_and_a_variants_own_splits_go(llama, tmp_path):
    convert(llama, "gguf", output=tmp_path, quant="Q8_0")
    convert(llama, "gguf", output=tmp_path, quant="Q4_0", file_name="[a]*-{ftype}.gguf", shard_size="500K")
    convert(llama, "gguf", output=tmp_path, quant="Q4_0", file_name="[a]*-{ftype}.gguf")
    assert sorted(path.name for path in tmp_path.glob("*.gguf")) == ["Tiny-Q8_0.gguf", "[a]*-q4_0.gguf"]


@pytest.mark.parametrize("shard_size", [None, "700K"])
def test_the_output_may_lie_beside_its_source_but_never_takes_its_place(llama, tmp_path, shard_size):
    convert(llama, "gguf", output=tmp_path, shard_size=shard_size)
    sources = {path: path.read_bytes() for path in sorted(tmp_path.glob("*.gguf"))}
    source = next(iter(sources))
    convert(source, "gguf", output=tmp_path, quant="Q8_0")
    assert (tmp_path / "Tiny-Q8_0.gguf").is_file()
    for keys in ({}, {"shard_size": "900K"}, {"quant": "Q4_0", "file_name": "Tiny-BF16.gguf"}):
        with pytest.raises(ConvlibError, match="source"):
            convert(source, "gguf", output=tmp_path, force=True, **keys)
    assert {path: path.read_bytes() for path in sources} == sources


@pytest.mark.parametrize("name", ["模" * 80, "caf\udce9", "a" * 250])
def test_any_source_name_gives_a_file_name_that_fits(tmp_path, name):
    make_llama(tmp_path / "source")
    shutil.move(tmp_path / "source", tmp_path / name)
    convert(tmp_path / name, "gguf", output=tmp_path / "out", shard_size="500K")
    names = [path.name for path in (tmp_path / "out").glob("*.gguf")]
    assert len(names) > 1 and all(each.startswith(name[:3]) and len(each.encode()) < 200 for each in names)


@pytest.mark.parametrize("name", ["../x.gguf", "x.bin", ".gguf", "模" * 80 + ".gguf"])
def test_a_file_name_that_is_no_plain_gguf_name_is_refused(llama, tmp_path, name):
    with pytest.raises(ConvlibError, match="file_name"):
        convert(llama, "gguf", output=tmp_path, file_name=name)
