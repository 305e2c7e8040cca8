"""Streaming: each byte is fetched once, the buffer is bounded, and nothing is left."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import numpy as np
import pytest

from convlib.errors import Cancelled
from convlib.sources.hub import spool
from convlib.sources.location import Location, open_model
from convlib.tasks import convert
from convlib.tensor.layout import transpose
from tests.support.builds import contents
from tests.support.oracles import need_hub_model
from tests.support.remote import until

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def tensors(hub):
    tensors = open_model(Location(repository=hub.name), stream=True).tensors
    hub.sent.clear()
    return tensors


def reserve(tensor, folder, cancelled):
    return tensor.file.reserve(tensor.offset, tensor.nbytes, folder, cancelled)


def bytes_under(*folders):
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


def test_variants_share_one_fetch_and_leave_no_source(hub, tensors):
    streamed = convert(hub.name, "mlx", bits=[4, 8], stream=True, output=hub.folder / "streamed" / "{variant}")
    assert hub.bytes_sent == hub.weight_bytes
    assert not hub.cache.exists()
    local = convert(hub.source, "mlx", bits=[4, 8], output=hub.folder / "local" / "{variant}")
    for ours, theirs in zip(streamed, local, strict=True):
        assert contents(ours.output)["model.safetensors"] == contents(theirs.output)["model.safetensors"]


def test_a_build_keeps_to_a_small_buffer(hub, tensors, monkeypatch):
    monkeypatch.setattr(spool, "AHEAD", 4)
    sizes = []
    hub.hold = lambda name, start: sizes.append(spool.SPOOL._slots * spool.BLOCK)
    hub.build(stream=True, shard_size="1G", jobs=2)
    largest = max(weight.nbytes for weight in hub.weights.values()) + spool.BLOCK
    assert 0 < max(sizes) <= 4 * spool.BLOCK + 3 * largest < hub.weight_bytes / 2
    assert hub.bytes_sent == hub.weight_bytes


def test_a_tensor_that_is_read_by_columns_is_fetched_once(hub, tensors, tmp_path):
    name = "model.embed_tokens.weight"
    turned = transpose(tensors[name], (1, 0))
    with reserve(tensors[name], tmp_path, Event()):
        tiles = [turned.numpy(((row, row + 16), (0, 320))) for row in range(0, 128, 16)]
        assert os.fstat(spool.SPOOL._descriptor).st_nlink == 0
    assert np.concatenate(tiles).tobytes() == hub.weights[name].T.tobytes()
    assert hub.bytes_sent == tensors[name].nbytes
    until(lambda: spool.SPOOL._descriptor == -1)


def test_reads_in_any_order_get_their_own_bytes(hub, tensors, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "AHEAD", 3)
    cancelled, held = Event(), {name: ExitStack() for name in tensors}
    for name, tensor in tensors.items():
        held[name].enter_context(reserve(tensor, tmp_path, cancelled))

    def read(name):
        with held[name]:
            # Some are given up unread, while their blocks are on the way.
            return "k_proj" in name or tensors[name].numpy().tobytes() == hub.weights[name].tobytes()

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(read, np.random.default_rng(0).permutation(list(tensors))))
    assert hub.bytes_sent <= hub.weight_bytes


def test_a_stalled_read_ends_when_the_run_is_cancelled(hub, tensors, tmp_path):
    tensor, cancelled = tensors["lm_head.weight"], Event()
    hub.hold = lambda name, start: cancelled.set() or True
    with reserve(tensor, tmp_path, cancelled), pytest.raises(Cancelled):
        tensor.numpy()


def test_a_remote_tensor_pickles(hub, tensors):
    copy = pickle.loads(pickle.dumps(tensors["lm_head.weight"]))
    assert copy.numpy().tobytes() == hub.weights["lm_head.weight"].tobytes()


def test_the_real_smollm_streamed_equals_the_local_build(tmp_path, monkeypatch):
    (local,) = convert(need_hub_model(SMOLLM), "mlx", bits=4, output=tmp_path / "local")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path / "cache"))
    (streamed,) = convert(SMOLLM, "mlx", bits=4, stream=True, output=tmp_path / "streamed")
    ours, theirs = contents(streamed.output), contents(local.output)
    # The local snapshot may lack a side file or two, and conversion.json lists those.
    assert [name for name in theirs if ours[name] != theirs[name]] in ([], ["conversion.json"])
    assert not (tmp_path / "hub").exists()
    assert bytes_under(tmp_path / "cache" / "hub", streamed.output / ".convlib") < 5 << 20
