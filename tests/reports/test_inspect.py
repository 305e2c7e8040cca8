import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from benchmarks import gpt_oss
from benchmarks.checkpoints import write_checkpoint
from convlib.errors import ConvlibError
from convlib.files import LocalFile
from convlib.reports.inspect import inspect
from convlib.reports.inspect.patterns import patterns
from convlib.sources.location import Location
from tests.support.folders import POINTER, put
from tests.support.gpt_oss import make_gpt_oss
from tests.support.hub import StandInHub
from tests.support.models import make_llama, save_checkpoint
from tests.support.oracles import need_hub_model, need_module, need_transformers
from tests.support.quantized import FOREIGN, edit_config, make_fp8_llama, mlx_convert, mlx_module

INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00003.safetensors"


@pytest.fixture
def report(capsys):
    """The JSON report, with the screen under "text", once both have given the expected exit status."""

    def run(path, status=0):
        location = path if isinstance(path, Location) else Location(path)
        capsys.readouterr()
        assert inspect(location, as_json=False) == status, capsys.readouterr().out
        text = capsys.readouterr().out
        assert inspect(location, as_json=True) == status
        return {**json.loads(capsys.readouterr().out), "text": text}

    return run


def schemes(found):
    return [
        (entry["mode"], entry["bits"], entry["group_size"], len(entry["modules"])) for entry in found["quantization"]
    ]


def test_a_full_size_gpt_oss_fits_one_screen_and_no_weight_is_read(tmp_path, report, monkeypatch):
    write_checkpoint(
        tmp_path, gpt_oss.config(), gpt_oss.shapes(gpt_oss.config()), gpt_oss.dtype, shards=15, sparse=True
    )
    sizes, read = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *call: sizes.append(len(call[2])) or read(*call))
    found = report(tmp_path)
    transformers, plain = need_transformers(), gpt_oss.config(quantization_config=None)
    with need_module("torch").device("meta"):
        model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**plain))
    assert found["parameters"] == model.num_parameters()
    assert schemes(found) == [("mxfp4", 4, 32, 72)]
    assert 0 < sum(sizes) < 1 << 20
    assert len(found["text"].splitlines()) < 40
    assert "[128, 5760, 90, 16]  model.layers.{0..35}.mlp.experts.gate_up_proj_blocks" in found["text"]


def test_the_command_imports_nothing_heavy(tmp_path):
    make_gpt_oss(tmp_path)
    script = "import sys; from convlib.tasks.cli import run; run(['inspect', sys.argv[1]]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).splitlines()[-1].split()
    assert "convlib.reports.inspect" in loaded
    assert not {"numba", "llvmlite", "mlx", "gguf", "transformers", "huggingface_hub", "rich", "doit"} & set(loaded)


def test_mxfp4_q4_has_mlx_lms_counts_and_three_schemes(tmp_path, report):
    make_gpt_oss(tmp_path / "source")
    folder, utils = mlx_convert(tmp_path / "source", tmp_path / "mlx", quantize=True), need_module("mlx_lm.utils")
    found, model = report(folder), utils.load_model(folder)[0]
    assert schemes(found) == [("mxfp4", 4, 32, 6), ("affine", 4, 64, 10), ("affine", 8, 64, 2)]
    assert found["quantization"][2]["modules"] == ["model.layers.0.mlp.router", "model.layers.1.mlp.router"]
    # mlx-lm counts only modules without children, and so misses the 16 attention sinks.
    assert found["parameters"] == utils.get_total_parameters(model) + 16 == report(tmp_path / "source")["parameters"]
    assert found["bits_per_weight"] == pytest.approx(utils.compute_bits_per_weight(model), abs=0.002)
    assert len(found["text"].splitlines()) < 55


def test_a_plain_model_is_not_called_quantized(tmp_path, report):
    weights = make_llama(tmp_path, shards=3)
    found = report(tmp_path)
    assert (found["quantization"], found["bits_per_weight"], found["dtypes"]) == ([], 16, {"BF16": len(weights)})
    assert found["bytes"] == sum(weight.nbytes for weight in weights.values())
    assert {entry["name"]: tuple(entry["shape"]) for entry in found["tensors"]} == {
        n: w.shape for n, w in weights.items()
    }
    assert "No weight is quantized" in found["text"]
    assert {entry["file"] for entry in report(tmp_path / SECOND)["tensors"]} == {SECOND}


def test_every_file_is_accounted_for(tmp_path, report):
    make_llama(put(tmp_path, {"hf_token.txt": "", "optimizer.pt": "", "data/a": "", "vocab.txt": POINTER}))
    found = report(tmp_path, 1)
    assert found["folder"] == {
        **dict.fromkeys(["config.json", "model.safetensors"], "read"),
        **dict.fromkeys(["tokenizer.json", "tokenizer_config.json"], "carried over"),
        **dict.fromkeys(["data/", "hf_token.txt"], "left out"),
        "optimizer.pt": "irrelevant",
        "vocab.txt": "refused",
    }
    assert "Left out      data/, hf_token.txt\n" in found["text"]


def test_fp8_scales_are_not_parameters(tmp_path, report):
    weights = make_fp8_llama(tmp_path)
    found = report(tmp_path)
    assert found["parameters"] == sum(weight.size for weight in weights.values())
    assert schemes(found) == [("e4m3", 8, 128, 14)]


@pytest.mark.parametrize("name", FOREIGN)
def test_formats_that_are_not_decoded_are_named_and_counted(tmp_path, report, name):
    settings, tensors, scheme = FOREIGN[name]
    found = report(save_checkpoint(tmp_path, tensors, {"quantization_config": settings}))
    assert (found["parameters"], schemes(found)) == (256 * 512, [(*scheme, 1)])
    assert f"does not decode {name}" in found["text"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"quant_method": "awq", "bits": 8}, "bits 8, but layer has 4"), ({"quant_method": "gptq"}, "as AWQ")],
)
def test_awq_is_checked_against_its_config(tmp_path, report, settings, words):
    assert words in report(save_checkpoint(tmp_path, FOREIGN["AWQ"][1], {"quantization_config": settings}), 1)["text"]


def test_mlx_codes_with_a_wrong_config_are_shown_as_they_are(tmp_path, report):
    tensors = mlx_module("proj", (6, 256))[0] | {"norm.weight": np.ones(256, "f4")}
    found = report(save_checkpoint(tmp_path, tensors, {"quantization": {"bits": 8, "group_size": 64}}), 1)
    assert (found["parameters"], schemes(found)) == (7 * 256, [("affine", 4, 64, 1)])


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def set_in_config(**values):
    return lambda folder: edit_config(folder, lambda config: config.update(values))


@pytest.mark.parametrize(
    ("damage", "words", "shown"),
    [
        (lambda f: (f / SECOND).unlink(), f"lacks {SECOND}", 14),
        (lambda f: (f / SECOND).write_bytes((f / SECOND).read_bytes()[:-1]), "1 byte shorter", 21),
        (lambda f: (f / SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS", 14),
        (lambda f: (f / INDEX).write_text("{"), f"{INDEX} is not valid JSON", 21),
        (lambda f: (f / "config.json").write_text("[]"), "config.json must hold", 21),
        (lambda f: edit_index(f, lambda m: m.update(ghost=SECOND)), "puts ghost in", 21),
        (lambda f: edit_index(f, lambda m: m.update({"lm_head.weight": SECOND})), "but it is in", 21),
        (lambda f: edit_index(f, lambda m: m.pop("lm_head.weight")), "does not list", 21),
        (set_in_config(num_hidden_layers=3), "3 layers, but there are weights for 2", 21),
        (set_in_config(num_hidden_layers=1), "1 layers, but there are weights for 2", 21),
        (set_in_config(vocab_size=300), "gives [300, 128]", 21),
        (set_in_config(num_key_value_heads=8), "gives [256, 128]", 21),
        (set_in_config(quantization={"bits": 4}), "no weight is packed", 21),
    ],
)
def test_a_broken_model_is_reported_with_what_can_be_read(tmp_path, report, damage, words, shown):
    make_llama(tmp_path, shards=3)
    damage(tmp_path)
    found = report(tmp_path, 1)
    assert words in found["problems"][0]
    assert f"PROBLEM: {found['problems'][0]}" in found["text"]
    assert len(found["tensors"]) == shown


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_tensor_that_is_absent_is_named(tmp_path, report, name):
    weights = make_llama(tmp_path)
    del weights[name]
    assert f"No file holds {name.removeprefix('model.')}." in report(save_checkpoint(tmp_path, weights), 1)["text"]


def test_a_config_of_wrong_types_cannot_break_or_steer_the_screen(tmp_path, report):
    make_llama(tmp_path)
    set_in_config(model_type="\x1b[2J\nx", architectures=7, hidden_size="wide", num_hidden_layers=[2])(tmp_path)
    assert "Architecture   [2J x\n" in report(tmp_path)["text"]


@pytest.mark.parametrize(
    ("name", "words"), [("nowhere", "does not exist"), ("a.gguf", "does not exist"), ("", "no .safe")]
)
def test_nothing_to_show_is_an_error(tmp_path, name, words):
    with pytest.raises(ConvlibError, match=words):
        inspect(Location(tmp_path / name), as_json=False)


def test_an_adapter_shows_its_settings_and_is_checked_against_them(tmp_path, report):
    make_llama(tmp_path / "base")
    peft, base = need_module("peft"), need_transformers().LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "down_proj"]))
    model.save_pretrained(tmp_path / "adapter")
    found, config = report(tmp_path / "adapter"), tmp_path / "adapter/adapter_config.json"
    assert found["parameters"] == model.get_nb_trainable_parameters()[0]
    assert "rank 4, alpha 12, modules 4" in found["text"]
    config.write_text(config.read_text().replace('"r": 4', '"r": 8'))
    assert "has rank 4, but adapter_config.json says 8" in report(tmp_path / "adapter", 1)["text"]


def write_gguf(path, layers=2, **options):
    gguf = need_module("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(layers)
    writer.add_token_list(list("abcdef"))
    writer.add_tensor("token_embd.weight", np.ones((6, 256), "f2"))
    for layer in range(2):
        writer.add_tensor(
            f"blk.{layer}.attn_q.weight", np.zeros((8, 144), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q4_K
        )
    writer.add_tensor("output.weight", np.zeros((6, 8 * 34), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_has_the_counts_of_ggufs_own_reader(tmp_path, report):
    path = write_gguf(tmp_path / "blob")
    found, tensors = report(path), need_module("gguf").GGUFReader(path).tensors
    assert found["parameters"] == sum(tensor.n_elements for tensor in tensors)
    assert found["bytes"] == sum(tensor.n_bytes for tensor in tensors)
    assert schemes(found) == [("Q4_K", 4, 256, 2), ("Q8_0", 8, 32, 1)]
    assert found["architecture"] == {"type": "llama", "layers": 2, "vocabulary": 6}
    path.write_bytes(path.read_bytes()[:-100])
    assert report(path, 1)["tensors"] == found["tensors"]
    assert "block_count is 3" in report(write_gguf(tmp_path / "a.gguf", layers=3), 1)["text"]


def test_a_split_gguf_is_one_model_and_two_models_are_not(tmp_path, report):
    write_gguf(tmp_path / "a.gguf", split_max_tensors=2)
    assert len(report(tmp_path)["tensors"]) == len(report(tmp_path / "a-00002-of-00002.gguf")["tensors"]) == 4
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    assert "lacks a-00002-of-00002.gguf" in report(tmp_path, 1)["text"]
    write_gguf(tmp_path / "b.gguf")
    with pytest.raises(ConvlibError, match="several GGUF models"):
        inspect(Location(tmp_path), as_json=False)


def test_a_hub_id_is_read_without_downloading_weights(tmp_path, report, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = report(need_hub_model(name))
    for variable in ("HF_HUB_CACHE", "CONVLIB_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    assert report(Location(repository=name))["tensors"] == expected["tensors"]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20


def test_gguf_and_broken_models_on_the_hub(tmp_path, report, monkeypatch):
    make_llama(tmp_path / "repository/broken", shards=3)
    (tmp_path / "repository/broken" / SECOND).unlink()
    expected = report(write_gguf(tmp_path / "repository/a.gguf"))["tensors"]
    with closing(StandInHub()) as hub:
        hub.publish(tmp_path / "repository")
        for variable, value in hub.environment(tmp_path / "home").items():
            monkeypatch.setenv(variable, value)
        for suffix in ("", ":a.gguf"):
            assert report(Location.parse(hub.name + suffix, tmp_path))["tensors"] == expected
        assert len(report(Location.parse(f"{hub.name}:broken", tmp_path), 1)["tensors"]) == 14


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ([f"a.{n}.fc1" for n in range(12)], "a.{0..11}.fc1"),
        ([f"a.{n}.w" for n in range(0, 12, 2)], "a.{0..10..2}.w"),
        ([f"a.{n}.w" for n in (0, 3, 6, 7)], "a.{0,3,6..7}.w"),
        ([f"a.{n}.e.{m}.{p}.w" for n in range(3) for m in range(4) for p in "kv"], "a.{0..2}.e.{0..3}.{k,v}.w"),
    ],
)
def test_names_become_patterns(names, pattern):
    assert patterns([*((name, "one") for name in names), ("a.99.w", "two")]) == [
        (pattern, "one", len(names)),
        ("a.99.w", "two", 1),
    ]
