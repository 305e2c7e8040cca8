import numpy as np
import pytest

from convlib.tasks import convert
from tests.sources.hub.conftest import hub, stream  # noqa: F401
from tests.support.builds import contents
from tests.support.gguf_sources import edited, to_gguf


@pytest.mark.parametrize("keys", [{"target": "gguf", "quant": "Q8_0"}, {"target": "safetensors"}], ids=str)
def test_splits_give_the_local_build_and_are_then_planned_offline(hub, stream, keys, tmp_path, monkeypatch):  # noqa: F811
    # Restoring reads this table's values, which must be at hand offline too.
    table = {"rope_freqs.weight": np.linspace(1, 4, 16, dtype=np.float32)}
    whole = edited(to_gguf(hub.source, tmp_path / "whole"), tmp_path / "Tiny-BF16.gguf", tensors=table)
    convert(whole, "gguf", output=tmp_path / "repository/BF16", shard_size="700K")
    hub.publish(tmp_path / "repository")
    last = max((tmp_path / "repository/BF16").glob("*.gguf"))

    source = f"{hub.name}:BF16/{last.name}"
    assert convert(source, output=hub.output, stream=stream, **keys)[0].built
    convert(last, output=tmp_path / "local", **keys)
    assert contents(hub.output) | {"conversion.json": 0} == contents(tmp_path / "local") | {"conversion.json": 0}

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.requests.clear()
    assert not convert(source, output=hub.output, stream=stream, **keys)[0].built
    assert not hub.requests
