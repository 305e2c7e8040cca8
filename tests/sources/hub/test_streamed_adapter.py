import pytest

from convlib.errors import ConvlibError
from tests.support.adapters import lora_pairs, save_adapter


def test_a_lost_adapter_is_refused_when_streaming_too(hub):
    shapes = {name: weight.shape for name, weight in hub.weights.items() if "0.self_attn.k_proj" in name}
    adapter = save_adapter(hub.folder / "faint", lora_pairs(shapes, size=1e-3))
    with pytest.raises(ConvlibError, match="survives rounding"):
        hub.build(stream=True, adapters=adapter, dtype="bfloat16")
    assert not list(hub.output.glob("*.safetensors")) and not list(hub.cache.rglob("*.safetensors"))
    (note,) = (note for note in hub.build(stream=True, adapters=adapter).notes if "survives" in note)
    assert note.startswith("100%")
