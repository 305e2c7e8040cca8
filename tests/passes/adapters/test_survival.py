"""The share of a change that survives, against the same measure over every weight that MLX loads."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from convlib.passes.adapters import merge_adapters
from convlib.passes.adapters.survival import survival
from convlib.passes.decode import unpack
from convlib.sources.folder import read_local
from convlib.tasks import convert
from convlib.tensor.encoding import encode
from convlib.tensor.layout import concatenate
from convlib.tensor.mlx_encoding import mlx_encoding
from tests.support.adapters import PREFIX, lora_pairs, merged, save_adapter
from tests.support.models import llama_config, llama_shapes, load_weights, make_llama

SHAPES = llama_shapes(llama_config())
MODULE = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    make_llama(folder / "plain")
    convert(folder / "plain", bits=4, output=folder / "packed")
    return folder


def loaded(folder):
    weights = load_weights(folder)
    parts = (weights[f"{MODULE}.{part}"] for part in ("weight", "scales", "biases"))
    return np.array(mx.dequantize(*parts, bits=4).astype(mx.float32))


@pytest.mark.parametrize(
    ("source", "size", "lost"), [("packed", 0.01, True), ("packed", 0.1, False), ("plain", 0.01, False)]
)
def test_requantizing(sources, tmp_path, source, size, lost):
    a, b = (pairs := lora_pairs({f"{MODULE}.weight": SHAPES[f"{MODULE}.weight"]}, size=size)).values()
    adapter = save_adapter(tmp_path / "tuned", pairs)
    (result,) = convert(sources / source, bits=4, adapters=adapter, output=tmp_path / "out")
    untrained = save_adapter(tmp_path / "untrained", {key: 0 * value for key, value in pairs.items()})
    convert(sources / source, bits=4, adapters=untrained, output=tmp_path / "without")
    change = 3 * b @ a
    share = ((loaded(tmp_path / "out") - loaded(tmp_path / "without")) * change).sum() / (change**2).sum()
    model = merge_adapters(unpack(read_local(sources / source)), [read_local(adapter)])
    (found,) = survival(model, encode(model.tensors[f"{MODULE}.weight"], mlx_encoding(bits=4)))
    assert found.share == pytest.approx(share, abs=0.03) and found.lost == lost
    (note,) = (note for note in result.notes if "survives" in note)
    assert note.startswith("Warning") == lost


def test_each_adapter_is_measured_apart(sources, tmp_path):
    sizes = {"large": 0.05, "tiny": 1e-4, "untrained": 0}
    adapters = [save_adapter(tmp_path / name, lora_pairs(SHAPES, size=size)) for name, size in sizes.items()]
    lengths = {f"{PREFIX}{MODULE}.lora_magnitude_vector": np.full(192, 0.6, np.float32)}
    dora = save_adapter(tmp_path / "dora", lora_pairs({f"{MODULE}.weight": (192, 128)}) | lengths, use_dora=True)
    model = merged(sources / "plain", *adapters, dora)
    joined = concatenate([model.tensors["lm_head.weight"], model.tensors[f"{MODULE}.weight"]])
    large, tiny, untrained, rescaled = survival(model, [joined, model.tensors["model.layers.0.mlp.up_proj.weight"]])
    assert large.share == pytest.approx(1, abs=0.05) and rescaled.share == pytest.approx(1, abs=0.01)
    # The large change takes the weights off BF16's grid, so even the tiny one tips some of them over.
    assert not tiny.lost and untrained.share is None and "Check that it was trained" in str(untrained)


def test_a_build_with_nothing_to_do_samples_nothing(sources, tmp_path, monkeypatch):
    monkeypatch.setattr("convlib.files.SETTLE_NS", 0)
    keys = {"adapters": save_adapter(tmp_path / "tuned", lora_pairs(SHAPES, size=1e-4)), "output": tmp_path / "out"}
    (first,) = convert(sources / "plain", "safetensors", **keys)
    with mock.patch("convlib.passes.adapters.survival.MeasureSurvival.measure", side_effect=AssertionError):
        (second,) = convert(sources / "plain", "safetensors", **keys)
    assert first.notes == second.notes and first.notes[0].startswith("Warning: only")
