"""Rules, and the combinations of keys that are refused."""

import json

import mlx.core as mx
import pytest

from benchmarks.sweep.compare import convert_upstream, differences, load_strictly
from convlib import ConvlibError
from convlib.tasks import convert
from tests.support.builds import computed
from tests.support.models import load_weights


def test_rules_equal_the_same_predicate_in_mlx_lm(llama, tmp_path):
    rules = [
        "layers.0.mlp=keep",
        "down_proj=6/group_size:32",
        {"pattern": "*_head", "mode": "mxfp8"},
        "layers.[23].self_attn=nvfp4",
        "v_proj=group_size:128",
    ]

    def predicate(path, _):
        if ".0.mlp" in path:
            return False
        choices = {
            "down_proj": (32, 6, "affine"),
            "lm_head": (32, 8, "mxfp8"),
            ".2.self_attn": (16, 4, "nvfp4"),
            ".3.self_attn": (16, 4, "nvfp4"),
            "v_proj": (128, 3, "affine"),
        }
        found = next((choice for part, choice in choices.items() if part in path), None)
        return dict(zip(("group_size", "bits", "mode"), found, strict=True)) if found else True

    convert(llama, output=tmp_path / "ours", bits=3, rules=rules)
    convert_upstream("mlx-lm", llama, tmp_path / "theirs", bits=3, preset=predicate)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []
    assert load_strictly("mlx-lm", tmp_path / "ours")[0].lm_head.mode == "mxfp8"


def test_rules_alone_quantize_only_what_they_name(llama, tmp_path):
    convert(llama, output=tmp_path / "out", rules=["lm_head=8"])
    assert [name for name in load_weights(tmp_path / "out") if name.endswith(".scales")] == ["lm_head.scales"]
    assert load_strictly("mlx-lm", tmp_path / "out")[0].lm_head.bits == 8


def test_a_changed_rule_encodes_only_what_it_touches(llama, tmp_path):
    convert(llama, output=tmp_path / "out", bits=4, rules=["lm_head=8"])
    with computed() as names:
        convert(llama, output=tmp_path / "out", bits=4, rules=["lm_head=6"])
    assert sorted(names) == ["lm_head.biases", "lm_head.scales", "lm_head.weight"]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["quantization"]["lm_head"]["bits"] == 6


def test_the_search_lowers_the_error_and_leaves_other_modes_alone(llama, tmp_path):
    def error(fit):
        convert(llama, output=tmp_path / fit, bits=3, fit=fit, rules=["embed_tokens=mxfp4"])
        head = load_strictly("mlx-lm", tmp_path / fit)[0].lm_head
        values = mx.dequantize(head.weight, head.scales, head.biases, bits=3).astype(mx.float32)
        return (values - load_weights(llama)["lm_head.weight"]).square().mean().item()

    assert error("search") < 0.9 * error("range")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bits": 7}, "no bits = 7"),
        ({"bits": 4, "group_size": 48}, "no group_size = 48"),
        ({"bits": [4, 8], "mode": "mxfp4"}, "mxfp4 mode has no bits = 8"),
        ({"group_size": 32}, "nothing is quantized"),
        ({"preset": "mixed_4_6", "mode": "mxfp4"}, "is affine"),
        ({"preset": "mixed_4_6", "bits": [4, 8]}, "chooses the bits"),
        ({"preset": "mixed_4_8"}, "mlx-lm .* the preset mixed_4_8 does not apply"),
        ({"bits": 4, "fit": "range", "imatrix": "file"}, "only guides"),
        ({"bits": 4, "rules": ["attn_v=8"]}, "matches nothing"),
        ({"bits": 4, "rules": ["norm=8"]}, "matches nothing"),
        ({"bits": 4, "rules": ["lm_head=kep"]}, "Did you mean 'keep'"),
        ({"bits": 4, "rules": ["lm_head=7"]}, "In the rule lm_head=7: .*no bits = 7"),
        ({"bits": 4, "rules": ["lm_head=8/keep"]}, "contradicts itself"),
        ({"bits": 4, "rules": ["lm_head=bits:many"]}, "whole numbers"),
        ({"bits": 4, "rules": ["lm_head="]}, "sets nothing"),
    ],
)
def test_refused(llama, tmp_path, keys, message):
    with pytest.raises(ConvlibError, match=message):
        convert(llama, output=tmp_path / "{variant}out", **keys)
    assert not list(tmp_path.rglob("*.safetensors"))
