"""A quick part of the sweep, with every operation that a real loader was seen to use."""

import json

import mlx.core as mx
import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from benchmarks.checkpoints import write_checkpoint
from benchmarks.sweep.compare import convert_upstream, differences, load_strictly
from benchmarks.sweep.logits_report import unexplained
from benchmarks.sweep.report import page
from convlib import ConvlibError
from convlib.tasks import convert
from tests.support.builds import ROOT
from tests.support.models import BF16, differing, load_weights, save_checkpoint
from tests.support.oracles import need_module


@pytest.fixture(autouse=True)
def oracles():
    need_module("torch")
    need_module("mlx_vlm")


@pytest.mark.parametrize(
    ("loader", "architecture", "layout"),
    [
        pytest.param("mlx-lm", "qwen3_moe", "transformers", id="stacked experts and 8-bit routers"),
        pytest.param("mlx-lm", "deepseek_v3", "transformers", id="split attention and a cast predicate"),
        pytest.param("mlx-lm", "llama4", "transformers", id="fused and transposed experts"),
        pytest.param("mlx-lm", "falcon_h1", "transformers", id="scaling in place"),
        pytest.param("mlx-lm", "gpt_oss", "transformers", id="MXFP4 experts"),
        pytest.param("mlx-lm", "baichuan_m1", "MLX", id="a head that MLX normalizes whole"),
        pytest.param("mlx-vlm", "qwen3_5", "transformers", id="norm offsets and convolutions"),
        pytest.param("mlx-vlm", "qwen4_exp", "transformers", id="a fallback group size"),
        pytest.param("mlx-vlm", "ernie5_5_moe", "MLX", id="advice that depends on the bits"),
    ],
)
def test_equal_to_upstream(tmp_path, loader, architecture, layout):
    from benchmarks.sweep.trial import Outcome, trial

    assert trial(architecture, loader, tmp_path) == Outcome("equal", layout)


def test_norm_offsets_are_applied_once_however_often_the_model_is_converted(tmp_path):
    from benchmarks.sweep.checkpoints import saved_by_transformers

    saved_by_transformers("qwen3_5", "mlx-vlm", tmp_path / "source")
    convert(tmp_path / "source", output=tmp_path / "once")
    convert(tmp_path / "once", output=tmp_path / "twice", bits=4)
    convert(tmp_path / "twice", output=tmp_path / "thrice", bits=4)
    convert_upstream("mlx-vlm", tmp_path / "source", tmp_path / "theirs", bits=4)
    assert differences(tmp_path / "twice", tmp_path / "theirs") == []
    assert differing(load_weights(tmp_path / "thrice"), load_weights(tmp_path / "twice")) == []
    assert (
        abs(load_weights(tmp_path / "thrice")["language_model.model.norm.weight"].astype(mx.float32).mean() - 1) < 0.1
    )


def test_qwen_experts_as_transformers_5_counts_them(tmp_path):
    from benchmarks.sweep.checkpoints import saved_by_transformers

    saved_by_transformers("qwen3_moe", "mlx-lm", tmp_path / "source")
    convert_upstream("mlx-lm", tmp_path / "source", tmp_path / "theirs", bits=4)
    config = json.loads((tmp_path / "source" / "config.json").read_text())
    config["num_local_experts"] = config.pop("num_experts")
    (tmp_path / "source" / "config.json").write_text(json.dumps(config))
    convert(tmp_path / "source", output=tmp_path / "ours", bits=4)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []
    assert load_strictly("mlx-lm", tmp_path / "ours")[0].args.num_experts == 4


def test_fp8_deepseek_equals_mlx_lm_convert(tmp_path):
    from benchmarks.sweep.checkpoints import saved_by_transformers

    saved_by_transformers("deepseek_v3", "mlx-lm", tmp_path / "plain")
    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    weights, random = {}, np.random.default_rng(0)
    for name, array in load_weights(tmp_path / "plain").items():
        values = np.array(array.astype(mx.float32))
        weights[name] = (values * 500).astype(float8_e4m3fn) if "_proj" in name else values.astype(BF16)
        if "_proj" in name:
            blocks = [-(-length // 128) for length in values.shape]
            weights[f"{name}_scale_inv"] = random.uniform(1e-3, 3e-3, blocks).astype(np.float32)
    source = save_checkpoint(tmp_path / "source", weights, config, shards=3)
    convert(source, output=tmp_path / "ours", bits=4)
    convert_upstream("mlx-lm", source, tmp_path / "theirs", bits=4)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []


def test_a_whole_tensor_over_the_cap_is_refused_before_any_work(tmp_path):
    from benchmarks.sweep.checkpoints import saved_from_mlx

    saved_from_mlx("baichuan_m1", "mlx-lm", tmp_path / "tiny")
    config = json.loads((tmp_path / "tiny" / "config.json").read_text()) | {"vocab_size": 1 << 20}
    shapes = {name: array.shape for name, array in load_weights(tmp_path / "tiny").items()}
    shapes |= dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), (1 << 20, 128))
    write_checkpoint(tmp_path / "source", config, shapes, sparse=True)
    with pytest.raises(ConvlibError, match=r"lm_head.*memory"):
        convert(tmp_path / "source", output=tmp_path / "out", bits=4, memory="512M")
    assert not list(tmp_path.glob("out/**/*safetensors*"))


def test_a_module_that_packs_itself_is_refused_unless_kept(tmp_path):
    from benchmarks.sweep.checkpoints import saved_from_mlx

    saved_from_mlx("afm7", "mlx-lm", tmp_path / "source")
    with pytest.raises(ConvlibError, match=r"afm7 quantizes .* in a way of its own.* qkv_proj=keep"):
        convert(tmp_path / "source", output=tmp_path / "out", bits=4)
    convert(tmp_path / "source", output=tmp_path / "out", bits=4, rules=["qkv_proj=keep"])
    assert "model.embedding.scales" in load_weights(tmp_path / "out")


def test_the_page_lists_the_results_of_the_sweep():
    def without_versions(text):
        return [line for line in text.splitlines() if "last with" not in line]

    folder = ROOT / "benchmarks" / "sweep"
    results, logits = (json.loads((folder / name).read_text()) for name in ("results.json", "logits.json"))
    assert without_versions((ROOT / "docs" / "architectures.md").read_text()) == without_versions(page(results, logits))
    assert unexplained(logits) == []
