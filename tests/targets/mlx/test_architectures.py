"""A quick part of the sweep, with every operation that a real loader was seen to use."""

import json

import mlx.core as mx
import pytest

from benchmarks.sweep.compare import convert_upstream, differences
from benchmarks.sweep.report import page
from convlib import ConvlibError
from convlib.tasks import convert
from tests.support.builds import ROOT
from tests.support.models import differing, load_weights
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

    results = json.loads((ROOT / "benchmarks" / "sweep" / "results.json").read_text())
    assert without_versions((ROOT / "docs" / "architectures.md").read_text()) == without_versions(page(results))
