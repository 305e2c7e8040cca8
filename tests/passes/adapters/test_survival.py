"""The share of a change that survives, against the same measure over every weight that MLX loads."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.passes.adapters import merge_adapters
from convlib.passes.adapters.survival import survival
from convlib.passes.decode import unpack
from convlib.sources.folder import read_local
from convlib.sources.location import Location, open_adapter
from convlib.tasks import convert
from convlib.tensor.encoding import encode
from convlib.tensor.layout import concatenate
from convlib.tensor.mlx_encoding import mlx_encoding
from tests.support.adapters import PREFIX, lora_pairs, merged, save_adapter
from tests.support.models import BF16, differing, llama_config, llama_shapes, load_weights, make_llama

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
    (result,) = convert(sources / source, bits=4, adapters=adapter, output=tmp_path / "out", accept_adapter_loss=lost)
    untrained = save_adapter(tmp_path / "untrained", {key: 0 * value for key, value in pairs.items()})
    convert(sources / source, bits=4, adapters=untrained, output=tmp_path / "without")
    change = 3 * b @ a
    share = ((loaded(tmp_path / "out") - loaded(tmp_path / "without")) * change).sum() / (change**2).sum()
    model = merge_adapters(unpack(read_local(sources / source)), [open_adapter(Location(adapter))])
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


@pytest.mark.parametrize(
    ("source", "keys", "remedy", "mended"),
    [
        ("packed", {"bits": 4}, "keep more bits", {"bits": 8}),
        ("plain", {}, "dtype to float32 or float16", {"dtype": "float32"}),
        ("plain", {}, "or quantize", {"bits": 8}),
    ],
)
def test_a_loss_is_refused_and_the_remedy_works(sources, tmp_path, source, keys, remedy, mended):
    adapter = save_adapter(tmp_path / "tuned", lora_pairs(SHAPES, size=0.01 if source == "packed" else 0.001))
    inputs = {"source": sources / source, "adapters": adapter, "output": tmp_path / "out"}
    for _ in range(2):
        with pytest.raises(ConvlibError, match=rf"Only \d+% of the change that tuned .*{remedy}.*accept_adapter_loss"):
            convert(**inputs, **keys, force=True)
        assert not list((tmp_path / "out").glob("[!.]*"))
    (result,) = convert(**inputs, **mended)
    assert any("survives" in note and "Warning" not in note for note in result.notes)


def test_an_untrained_adapter_loses_nothing(sources, tmp_path):
    weight = np.array(load_weights(sources / "plain")[f"{MODULE}.weight"].astype(mx.float32))
    lengths = {f"{PREFIX}{MODULE}.lora_magnitude_vector": np.linalg.norm(weight.astype(np.float64), axis=1)}
    tensors = lora_pairs({f"{MODULE}.weight": weight.shape}, size=0) | lengths
    adapter = save_adapter(tmp_path / "dora", {key: t.astype(np.float32) for key, t in tensors.items()}, use_dora=True)
    (result,) = convert(sources / "plain", "safetensors", adapters=adapter, output=tmp_path / "out")
    assert any("Check that it was trained" in note for note in result.notes)
    assert not differing(load_weights(result.output), load_weights(sources / "plain"))


@pytest.mark.parametrize("added_rows", [0, 5])
def test_saved_modules_count(sources, tmp_path, added_rows):
    random, weights = np.random.default_rng(0), load_weights(sources / "plain")
    tensors = lora_pairs(SHAPES, size=0)
    kept = meant = 0
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before = np.array(weights[name].astype(mx.float32))
        after = before + 3e-5 * random.standard_normal(before.shape, np.float32)
        tensors[PREFIX + name] = np.concatenate([after, np.ones((added_rows, 128), np.float32)])
        kept += ((after.astype(BF16).astype(np.float32) - before) * (after - before)).sum()
        meant += np.square(after - before).sum()
    model = merged(sources / "plain", save_adapter(tmp_path / "tuned", tensors))
    (found,) = survival(model, model.tensors.values())
    assert found.share == pytest.approx(kept / meant, abs=found.margin) and found.lost


def test_noise_is_not_taken_for_a_loss(tmp_path):
    """At 2 bits so faint a change tips over very few codes, so the share found is far off, either way."""
    make_llama(tmp_path / "base", np.float32)
    shares = []
    for seed in range(6):
        pairs = lora_pairs({f"{MODULE}.weight": (192, 128)}, seed=seed, size=0.0018)
        model = merged(tmp_path / "base", save_adapter(tmp_path / str(seed), pairs))
        shares += survival(model, encode(model.tensors[f"{MODULE}.weight"], mlx_encoding(bits=2)))
    assert min(found.share for found in shares) < 0.5 and not any(found.lost for found in shares)


def test_a_build_with_nothing_to_do_samples_nothing(sources, tmp_path, monkeypatch):
    monkeypatch.setattr("convlib.files.SETTLE_NS", 0)
    keys = {"adapters": save_adapter(tmp_path / "tuned", lora_pairs(SHAPES, size=1e-3)), "output": tmp_path / "out"}
    (first,) = convert(sources / "plain", "safetensors", accept_adapter_loss=True, **keys)
    with mock.patch("convlib.passes.adapters.survival.MeasureSurvival.measure", side_effect=AssertionError):
        (second,) = convert(sources / "plain", "safetensors", accept_adapter_loss=True, **keys)
    assert first.notes == second.notes and first.notes[0].startswith("Warning: only")
