"""What several variants have in common is encoded once."""

from collections import Counter

import pytest

from convlib.engine import folder
from convlib.tasks import convert
from convlib.tensor.encoding import Encoded
from tests.support.builds import computed, contents, flip_bit
from tests.support.models import make_llama

LADDERS = {
    "gguf": ("quant", ["Q4_0", "Q5_0"], {"rules": "ffn_*=Q8_0"}),
    "mlx": ("bits", [4, 6], {"rules": "mlp=8"}),
}


@pytest.fixture
def encoded(monkeypatch):
    """How often each box of each distinct weight was encoded."""
    times, compute = Counter(), Encoded.compute

    def counting(self, box, inputs, tile):
        times[self.formula, tuple(leaf.name for leaf in self.leaves), box] += 1
        return compute(self, box, inputs, tile)

    monkeypatch.setattr(Encoded, "compute", counting)
    return times


def builder(tmp_path, target):
    key, values, keys = LADDERS[target]
    make_llama(tmp_path / "model")

    def build(which, output):
        chosen = [values[index] for index in which]
        return convert(tmp_path / "model", target, **{key: chosen}, **keys, output=tmp_path / output)

    return build


@pytest.mark.parametrize("target", LADDERS)
def test_variants_built_together_encode_each_weight_once(tmp_path, target, encoded):
    build = builder(tmp_path, target)
    together = build([0, 1], "ladder/{variant}")
    assert set(encoded.values()) == {1}
    encoded.clear()
    alone = [*build([0], "first"), *build([1], "second")]
    assert 2 in encoded.values()
    assert [contents(result.output) for result in together] == [contents(result.output) for result in alone]


@pytest.mark.parametrize("target", LADDERS)
def test_a_variant_added_later_copies_from_its_siblings_but_never_their_damage(tmp_path, target, encoded):
    build = builder(tmp_path, target)
    (first,) = build([0], "ladder/{variant}")
    (second,) = build([1], "ladder/{variant}")
    assert set(encoded.values()) == {1}
    expected = contents(build([1], "alone")[0].output)
    assert contents(second.output) == expected

    folder.forget(second.output)
    with computed() as names:
        build([1], "ladder/{variant}")
    assert any("up" in name for name in names)

    folder.clean(second.output)
    weights = max(first.output.iterdir(), key=lambda path: path.stat().st_size)
    for offset in range(0, weights.stat().st_size, 20_000):
        flip_bit(weights, offset)
    assert contents(build([1], "ladder/{variant}")[0].output) == expected
