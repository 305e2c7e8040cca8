"""MetaEncoder's recipe, on a tiny Muse Glimmer and on the headers of the real one."""

import json
import math

import pytest

from benchmarks import muse_glimmer
from benchmarks.checkpoints import write_checkpoint
from benchmarks.sweep.compare import convert_upstream, differences, load_strictly
from convlib.sources.folder import read_local
from convlib.tasks import convert
from convlib.tasks.targets.mlx import Mlx, MlxOptions
from tests.support.models import differing, load_weights
from tests.support.muse_glimmer import SIDE_FILES, make_muse_glimmer
from tests.support.oracles import need_module


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    need_module("mlx_vlm")
    folder = tmp_path_factory.mktemp("sources") / "meta-encoder"
    make_muse_glimmer(folder)
    return folder


def test_both_variants_equal_mlx_vlm_convert(source, tmp_path):
    results = convert(source, output=tmp_path / "{variant}", bits=[4, 8], revision="abc")
    stored = {name.removeprefix("model."): array for name, array in load_weights(source).items() if "vision" in name}
    for bits, result in zip((4, 8), results, strict=True):
        convert_upstream("mlx-vlm", source, tmp_path / f"theirs-{bits}", bits=bits)
        assert differences(result.output, tmp_path / f"theirs-{bits}") == []
        assert load_strictly("mlx-vlm", result.output).language_model.lm_head.bits == bits
        weights = load_weights(result.output)
        assert differing({name: weights[name] for name in stored}, stored) == []
        settings = {"group_size": 64, "bits": bits, "mode": "affine"}
        config = json.loads((source / "config.json").read_text())
        config["vision_config"]["skip_vision"] = True
        config |= {"quantization": settings, "quantization_config": settings}
        assert json.loads((result.output / "config.json").read_text()) == config
        for name in (*SIDE_FILES, "tokenizer.json", "tokenizer_config.json"):
            assert (result.output / name).read_bytes() == (source / name).read_bytes()
        expected = settings | {
            "source": "meta-encoder",
            "revision": "abc",
            "vision": "unchanged BF16",
            "source_tensors": 68,
            "quantized_modules": 18,
            "weight_bytes": sum(array.nbytes for array in weights.values()),
            "mlx": need_module("mlx.core").__version__,
        }
        assert json.loads((result.output / "conversion.json").read_text()).items() >= expected.items()
        assert result.usage.startswith("mlx_vlm.generate")


def test_a_preset_is_that_of_mlx_vlm(source, tmp_path):
    convert(source, output=tmp_path / "ours", preset="mixed_3_8")
    convert_upstream("mlx-vlm", source, tmp_path / "theirs", preset="mixed_3_8")
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []


def test_a_rule_reaches_a_renamed_module_and_the_vision_tower(source, tmp_path):
    convert(source, output=tmp_path / "out", bits=4, rules=["lm_head=6", "vision_tower.*.fc2=8"])
    model = load_strictly("mlx-vlm", tmp_path / "out")
    assert (model.language_model.lm_head.bits, model.vision_tower.layers[1].mlp.fc2.bits) == (6, 8)
    assert json.loads((tmp_path / "out" / "conversion.json").read_text())["vision"] == "quantized"


@pytest.mark.parametrize(("bits", "weight_bytes"), [(4, 19_514_005_504), (8, 33_440_700_416)])
def test_the_full_size_plan(source, tmp_path, bits, weight_bytes):
    config = muse_glimmer.config()
    shapes = muse_glimmer.shapes(config)
    write_checkpoint(tmp_path, config, shapes, shards=12, sparse=True)
    assert sum(map(math.prod, shapes.values())) == 29_776_626_688
    plan = Mlx().plan(read_local(tmp_path), MlxOptions(bits=(bits,)))
    expected = {"source_tensors": 1436, "quantized_modules": 418, "weight_bytes": weight_bytes}
    assert plan.provenance.items() >= expected.items()
    assert max(artifact.size for artifact in plan.artifacts) <= 2 << 30
