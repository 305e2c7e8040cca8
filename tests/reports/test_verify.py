import contextlib
import io
import json
import os
import re
import shutil
import sys
from html.parser import HTMLParser
from unittest import mock

import gguf
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import h3
from benchmarks.checkpoints import write_checkpoint
from convlib import ConvlibError
from convlib.engine import receipts
from convlib.engine.provenance import read_provenance
from convlib.files import stamp
from convlib.reports.verify import measuring
from convlib.tasks import convert
from convlib.tasks.verify import verify
from convlib.tensor import base
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.mlx_encoding import MlxEncoding
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import command, computed, contents, flip_bit, make_project, run
from tests.support.gpt_oss import make_gpt_oss
from tests.support.models import BF16, llama_config, llama_shapes, load_weights, make_llama, save_checkpoint
from tests.support.runtime import make_drafter, make_h3

WIDE = {"hidden_size": 256, "intermediate_size": 512}
UP = "model.layers.1.mlp.up_proj.weight"


def report(folder, **keys):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = verify(folder, as_json=True, **keys)
    found = json.loads(printed.getvalue())
    assert status == (0 if found["ok"] else 1) == bool(found["faults"])
    return found


def faults(folder, **keys):
    return [(fault["kind"], fault["file"]) for fault in report(folder, **keys)["faults"]]


def errors(found):
    return {weight["name"]: weight["error"] for weight in found["weights"]}


def relative_error(stored, exact):
    return np.linalg.norm(np.asarray(stored, float) - exact.astype(float)) / np.linalg.norm(exact.astype(float))


def locate(folder, name):
    files = read_provenance(folder).files
    return next((folder / path, made) for path in files for made in files[path].with_offsets() if made.name == name)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, make_llama(folder, **WIDE)


@pytest.fixture(scope="module")
def sharded(llama, tmp_path_factory):
    return convert(llama[0], output=tmp_path_factory.mktemp("built"), bits=4, shard_size="600K")[0].output


@pytest.fixture
def copy(sharded, tmp_path):
    """As it would arrive from the Hub: no receipts, and no source."""
    return shutil.copytree(sharded, tmp_path / "copy", ignore=shutil.ignore_patterns(".convlib"))


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def test_a_copy_passes_without_its_source_and_is_left_untouched(copy):
    record = copy / "conversion.json"
    record.write_text(record.read_text(), "utf-8-sig", newline="\r\n")
    before = sorted(copy.rglob("*"))
    found = report(copy)
    assert (found["ok"], found["compared"], len(found["weights"])) == (True, False, 21)
    assert found["totals"][-1]["bytes"] == sum(array.nbytes for array in load_weights(copy).values())
    assert sorted(copy.rglob("*")) == before


@given(data=st.data())
def test_one_flipped_bit_anywhere_is_caught_and_named(copy, data):
    files = read_provenance(copy).files
    path, made = data.draw(st.sampled_from([(path, made) for path in files for made in files[path].with_offsets()]))
    offset = made.offset + data.draw(st.integers(0, made.size - 1))
    flip_bit(copy / path, offset)
    fault = report(copy)["faults"][0]
    flip_bit(copy / path, offset)
    tensors = [made.name] if made.name and path.endswith(".safetensors") else []
    assert (fault["kind"], fault["file"], fault["tensors"]) == ("damaged", path, tensors)
    assert all(name in fault["message"] for name in [path, *tensors])


def test_swapped_shards(copy):
    first, second = shards(copy)[:2]
    first.rename(copy / "spare"), second.rename(first), (copy / "spare").rename(second)
    assert faults(copy) == [("swapped", first.name), ("swapped", second.name)]
    assert report(copy)["faults"][0]["message"] == f"{first.name} holds what belongs in {second.name}."


def test_a_shard_of_another_model_with_the_same_header_and_size(copy, tmp_path):
    make_llama(tmp_path / "other", seed=1, **WIDE)
    other = convert(tmp_path / "other", output=tmp_path / "built", bits=4, shard_size="600K")[0].output
    shutil.copy(shards(other)[1], copy)
    assert faults(copy) == [("swapped", shards(other)[1].name)]


def test_missing_short_long_and_stray_files(copy):
    gone, short, long, pointer = shards(copy)[:4]
    held = set(mx.load(str(gone)))
    gone.rename(copy / "model-old.safetensors")
    os.truncate(short, short.stat().st_size - 1)
    long.write_bytes(long.read_bytes() + b"\0")
    pointer.write_text("version https://git-lfs.github.com/spec/v1\n")
    for harmless in ("notes.txt", "._model.safetensors", "mmproj.gguf"):
        (copy / harmless).touch()
    expected = [("missing", gone), ("damaged", short), ("damaged", long), ("missing", pointer)]
    assert faults(copy) == [*((kind, path.name) for kind, path in expected), ("stray", "model-old.safetensors")]
    found = report(copy)
    assert set(found["faults"][0]["tensors"]) == held
    assert [len(fault["tensors"]) for fault in found["faults"][1:3]] == [1, 0]
    assert "mmproj.gguf" in found["notes"][0]


def test_an_index_that_disagrees_with_the_shards(copy):
    path = copy / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    home, index["weight_map"][UP] = index["weight_map"][UP], "model-9.safetensors"
    path.write_text(json.dumps(index))
    assert faults(copy) == [("damaged", path.name), ("index", path.name)]
    assert f"puts {UP} in model-9.safetensors, but it is in {home}" in report(copy)["faults"][1]["message"]


def test_the_next_build_repairs_just_the_damage_that_no_timestamp_shows(llama, tmp_path):
    keys = {"output": tmp_path / "out", "bits": 4, "shard_size": "600K"}
    output = convert(llama[0], **keys)[0].output
    clean, (file, made) = contents(output), locate(output, UP)
    flip_bit(file, made.offset + 7)
    receipts.amend(output, lambda path, receipt: replace(receipt, stamp=stamp((output / path).stat())))
    assert convert(llama[0], **keys)[0].built == []
    found = report(output)
    assert [(fault["kind"], fault["tensors"]) for fault in found["faults"]] == [("damaged", [UP])]
    assert [weight["name"] for weight in found["weights"] if weight["error"] is None] == [UP]
    with computed() as names:
        assert convert(llama[0], **keys)[0].built == [file.name]
    assert (names, contents(output), faults(output)) == ([UP], clean, [])


@pytest.mark.parametrize(
    "keys", [{"bits": 3}, {"bits": 8, "fit": "search"}, {"mode": "nvfp4"}, {"mode": "mxfp8"}], ids=str
)
def test_mlx_errors_equal_those_of_whole_tensors_that_mlx_loads(llama, tmp_path, keys, monkeypatch):
    output = convert(llama[0], output=tmp_path / "out", **keys)[0].output
    monkeypatch.setattr(base, "TILE_ELEMENTS", 40_000)
    monkeypatch.setattr(measuring, "RUN", 13_000)
    found, stored = report(output), load_weights(output)
    assert found["ok"] and found["compared"]
    for name, exact in llama[1].items():
        parts = [stored[part] for end in ("weight", "scales", "biases") if (part := name[:-6] + end) in stored]
        values = (
            mx.dequantize(*parts, bits=keys.get("bits"), mode=keys.get("mode", "affine")) if parts[1:] else parts[0]
        )
        assert errors(found)[name] == pytest.approx(relative_error(values.astype(mx.float32), exact), rel=1e-5)


def test_gguf_errors_equal_those_of_whole_tensors_that_gguf_py_reads(llama, tmp_path):
    (file,) = convert(llama[0], target="gguf", output=tmp_path / "out", quant="Q4_K_M")[0].output.glob("*.gguf")
    found, tensors = report(file), {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    assert found["ok"] and {w["name"]: w["type"] for w in found["weights"]} == {
        name: tensor.tensor_type.name for name, tensor in tensors.items()
    }
    for ours, theirs in {"blk.1.ffn_up.weight": UP, "output.weight": "lm_head.weight"}.items():
        values = gguf.dequantize(tensors[ours].data, tensors[ours].tensor_type)
        assert errors(found)[ours] == pytest.approx(relative_error(values, llama[1][theirs]), rel=1e-5)
    assert next(total["bits_per_weight"] for total in found["totals"] if total["type"] == "Q4_K") == 4.5


@pytest.mark.parametrize("target", ["h3", "dflash", "llm2vec", "safetensors"])
def test_every_other_target_passes_until_a_bit_flips(llama, tmp_path, target):
    source, keys = tmp_path / "source", {"bits": 4}
    if target == "llm2vec":
        branch = save_adapter(tmp_path / "lora", lora_pairs(llama_shapes(llama_config(**WIDE))))
        source, keys = llama[0], {"quant": "Q8_0", "branch_adapter": branch}
    elif target == "safetensors":
        keys, _ = {"dtype": "bfloat16"}, make_llama(source, np.float32)
    else:
        (make_h3 if target == "h3" else make_drafter)(source)
    output = convert(source, target=target, output=tmp_path / "out", **keys)[0].output
    found = report(output)
    assert found["ok"] and found["compared"] and 1e-3 < found["totals"][-1]["error"] < 0.1
    file, made = locate(output, found["weights"][-1]["name"])
    flip_bit(file, made.offset)
    assert [fault["tensors"] for fault in report(output)["faults"]] == [[made.name]]


def test_odd_tensors_and_codes_kept_from_a_quantized_source(sharded, tmp_path):
    odd = {"scalar": np.array(2.5, np.float32), "empty": np.ones((0, 3), np.float32), "ids": np.arange(5)}
    odd |= {"mask": np.array([0, -np.inf, np.nan, 1 / 3], np.float32), "zeros": np.zeros(4, np.float32)}
    source = save_checkpoint(tmp_path / "odd", odd)
    found = report(convert(source, target="safetensors", output=tmp_path / "out", dtype="float16")[0].output)
    third = pytest.approx(1 - float(np.float16(1 / 3)) * 3, rel=1e-3)
    assert found["ok"] and errors(found) == {"scalar": 0, "empty": 0, "ids": None, "mask": third, "zeros": 0}
    found = report(convert(sharded, output=tmp_path / "again", bits=4)[0].output)
    assert found["ok"] and (found["totals"][0]["bits_per_weight"], found["totals"][0]["error"]) == (4.5, 0)


def test_codes_repacked_for_gguf_decode_to_the_sources_values(tmp_path):
    make_gpt_oss(tmp_path / "source")
    found = report(convert(tmp_path / "source", target="gguf", quant="MXFP4_MOE", output=tmp_path / "out")[0].output)
    assert found["ok"] and {weight["error"] for weight in found["weights"] if weight["type"] == "MXFP4"} == {0}


def test_a_source_that_has_moved_or_differs_by_less_than_the_rounding(llama, copy, tmp_path):
    moved = shutil.copytree(llama[0], tmp_path / "renamed")
    found = report(copy, source=str(moved))
    assert (found["faults"], found["compared"]) == ([], True)
    weights = llama[1] | {UP: (llama[1][UP].astype(float) * 1.01).astype(llama[1][UP].dtype)}
    save_checkpoint(moved, weights)
    assert [(f["kind"], f["tensors"]) for f in report(copy, source=str(moved))["faults"]] == [("source", [UP])]
    save_checkpoint(moved, llama[1], json.loads((moved / "config.json").read_text()) | {"rope_theta": 5e5})
    assert ["config.json" in fault["message"] for fault in report(copy, source=str(moved))["faults"]] == [True]
    make_llama(moved, num_hidden_layers=3, **WIDE)
    assert "which the output lacks" in report(copy, source=str(moved))["faults"][-1]["message"]
    assert faults(copy, source=str(tmp_path / "nowhere")) == [("source", None)]


@pytest.mark.parametrize(
    ("encoding", "keys"), [(MlxEncoding, {"bits": 4}), (GgmlEncoding, {"target": "gguf", "quant": "Q6_K"})]
)
def test_an_encoder_that_is_wrong_every_time_is_caught_by_the_consumers_decoder(llama, tmp_path, encoding, keys):
    right = encoding.encode

    def wrong(self, values, importance, parts):
        right(self, np.ascontiguousarray(values[:, ::-1]), importance, parts)

    with mock.patch.object(encoding, "encode", wrong):
        found = report(convert(llama[0], output=tmp_path / "out", **keys)[0].output)
    assert [(fault["kind"], len(fault["tensors"])) for fault in found["faults"]] == [("error", 16)]


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_awkward_but_honest_weights_raise_no_alarm(llama, tmp_path, dtype):
    random = np.random.default_rng(0)
    kinds = {
        "q_proj": lambda shape: random.integers(-1, 2, shape) * 0.37,
        "k_proj": lambda shape: random.choice([-5.0, 5.0], shape),
        "v_proj": lambda shape: random.standard_normal(shape) * 1e-6,
        "o_proj": lambda shape: np.clip(random.standard_cauchy(shape), -2000, 2000),
        "up_proj": np.zeros,
        "down_proj": lambda shape: 1 + random.standard_normal(shape) * 0.01,
    }
    weights = {name: kinds.get(name.split(".")[-2], np.ones)(a.shape).astype(dtype) for name, a in llama[1].items()}
    source = save_checkpoint(shutil.copytree(llama[0], tmp_path / "source"), weights)
    modes = [{"mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")]
    for keys in [{"bits": [2, 4, 8]}, *modes, {"target": "gguf", "quant": ["Q4_0", "Q4_K_M", "Q8_0"]}]:
        for result in convert(source, output=tmp_path / "{variant}", **keys):
            assert report(result.output)["faults"] == []


def test_a_tensor_larger_than_the_cap_is_verified_within_it(tmp_path):
    shapes = {"blocks.0.mlp.fc1.weight": (26624, 8192)}
    write_checkpoint(tmp_path / "source", h3.config(), shapes, sparse=True)
    output = convert(tmp_path / "source", target="h3", output=tmp_path / "out", bits=2)[0].output
    # A child's peak starts at its parent's size, so a small process stands in between.
    launcher = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    printed = run("python", "-c", launcher, *command("convlib", "verify", output, "--memory", "384M"))
    assert "agrees with the source" in printed
    assert int(printed.split()[-1]) * (1 if sys.platform == "darwin" else 1024) < 384 << 20


def test_each_adapters_surviving_share(llama, tmp_path):
    shapes = llama_shapes(llama_config(**WIDE))
    attention, mlp = ({name: shapes[name] for name in shapes if part in name} for part in ("self_attn", "mlp"))
    strong = save_adapter(tmp_path / "strong", lora_pairs(attention))
    faint = save_adapter(tmp_path / "faint", lora_pairs(mlp, seed=2, size=3e-4))
    output = convert(llama[0], output=tmp_path / "out", adapters=[strong, faint], accept_adapter_loss=True)[0].output
    first, second = report(output)["adapters"]
    assert (first["name"], first["survived"], first["lost"]) == ("strong", pytest.approx(1, abs=0.02), False)
    assert (second["name"], second["lost"]) == ("faint", True)


def test_names_stay_text_on_the_page_and_in_the_terminal(tmp_path, capsys):
    hostile = '"><script src=x>[bold]$verdict&amp;'
    weights = {f"{hostile}.{n}.{hostile}.weight": np.full(4, n + 1 / 3, np.float32) for n in range(3)}
    source = save_checkpoint(tmp_path / hostile, weights)
    output = convert(source, target="safetensors", output=tmp_path / f"{hostile}\x1b[2J", dtype="float16")[0].output
    assert verify(output, html=tmp_path / "new" / "page.html") == 0
    printed = capsys.readouterr().out
    assert f"{hostile}\\x1b[2J: safetensors from {hostile}" in printed and "\x1b[2J" not in printed
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((tmp_path / "new" / "page.html").read_text())
    assert not [tag for tag, attributes in tags if tag == "script" or attributes.keys() & {"src", "href"}]
    cells = [attributes for _, attributes in tags if "heat" in attributes.get("class", "")]
    assert [cell["title"].partition(": ")[0] for cell in cells] == list(weights) and set(weights) <= set(texts)
    heats = [float(re.search(r"[0-9.]+", cell["style"])[0]) for cell in cells]
    assert np.argsort(heats).tolist() == np.argsort(list(errors(report(output)).values())).tolist()


def test_folders_that_cannot_be_verified(copy, tmp_path):
    with pytest.raises(ConvlibError, match="is a file of the model"):
        verify(copy, html=copy / "config.json")
    with pytest.raises(ConvlibError, match=r"has no conversion\.json"):
        verify(tmp_path)
    os.truncate(copy / "conversion.json", 100)
    with pytest.raises(ConvlibError, match="is damaged"):
        verify(copy)


def test_the_command_and_the_doit_task(tmp_path):
    make_drafter(tmp_path / "drafter")
    make_project(tmp_path, '[tiny]\nsource = "drafter"\ntarget = "dflash"\nbits = 4\n')
    convert(tmp_path / "drafter", target="dflash", bits=4, output=tmp_path / "out" / "tiny-4bit")
    printed = run("doit", "verify:tiny-4bit", cwd=tmp_path)
    assert "Worst tensors" in printed and "agrees with the source" in printed
    file, made = locate(tmp_path / "out" / "tiny-4bit", "norm.weight")
    flip_bit(file, made.offset)
    printed = run("convlib", "verify", "out/tiny-4bit", "--html", "page.html", cwd=tmp_path, status=1)
    assert "weights.safetensors is damaged in norm.weight" in printed
    assert 'class="bad" title="norm.weight' in (tmp_path / "page.html").read_text()
