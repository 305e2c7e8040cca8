import json
import os
import threading

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from benchmarks.checkpoints import write_file
from convlib import ConvlibError, WeightStore
from convlib.files import LocalFile
from convlib.runtime import arrays
from convlib.tensor.dtypes import ITEM_SIZES
from tests.support.models import BF16, differing, load_weights, make_llama, random_weights, save_checkpoint

READERS = pytest.mark.parametrize("reader", ["mlx", "memmap"])
GIB = 1024**3


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    make_llama(folder, shards=3, num_hidden_layers=4)
    return folder


@pytest.fixture
def reads(monkeypatch):
    """The thread and size of each read of a file."""
    seen, real = [], os.preadv

    def spy(descriptor, buffers, offset):
        seen.append((threading.current_thread(), len(buffers[0])))
        return real(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", spy)
    return seen


def save_raw(path, dtype, shape, data):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


@READERS
def test_every_tensor_of_every_shard_equals_mlx_own_reading(llama, reader, monkeypatch):
    monkeypatch.setattr(arrays, "SHARE_BYTES", 1001)
    store, expected = WeightStore(llama, reader=reader), load_weights(llama)
    assert differing(store.group(""), expected) == []
    assert (store.loads, store.bytes_read) == (len(expected), sum(array.nbytes for array in expected.values()))
    assert "lm_head.weight" in store and "lm_head" not in store
    assert store.headers["lm_head.weight"] == {"dtype": "BF16", "shape": [320, 128]}


@READERS
@pytest.mark.parametrize("shape", [[], [0, 3], [3, 5]], ids=str)
def test_every_dtype(tmp_path, reader, shape):
    for dtype, size in ITEM_SIZES.items():
        data = np.random.default_rng(0).integers(2 if dtype == "BOOL" else 60, size=size * int(np.prod(shape)))
        path = save_raw(tmp_path / f"{dtype}.safetensors", dtype, shape, data.astype(np.uint8).tobytes())
        value = WeightStore(path, reader=reader).get("w")
        if dtype in ("F64", "F8_E5M2", "F8_E8M0"):
            assert (value.dtype, list(value.shape)) == (mx.float64 if dtype == "F64" else mx.uint8, shape)
            assert np.array(value).tobytes() == data.astype(np.uint8).tobytes()
        else:
            assert differing({"w": value}, mx.load(str(path))) == []


@READERS
@given(
    rows=st.lists(st.integers(-320, 319), max_size=9)
    | st.slices(320)
    | st.integers(-320, 319)
    | st.sampled_from([np.array([[3, 1], [3, 319]], np.uint16), np.arange(320) % 7 == 0])
)
def test_rows_index_as_numpy_does(llama, reader, rows):
    expected = np.array(load_weights(llama)["lm_head.weight"].view(mx.uint16))[rows]
    value = WeightStore(llama, reader=reader).get("lm_head.weight", rows=rows)
    assert value.dtype == mx.bfloat16
    np.testing.assert_array_equal(np.array(value.view(mx.uint16)), expected, strict=True)


def test_rows_of_a_gigabyte_embedding_read_those_rows_alone(tmp_path, reads):
    path = tmp_path / "sparse.safetensors"
    write_file(path, {"w": (131072, 4096)}, lambda _: "BF16", sparse=True)
    with path.open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        file.write(np.full(4096, 3, BF16).tobytes())
    store = WeightStore(path, cache_gb=2)
    reads.clear()
    value = store.get("w", rows=mx.arange(2047, 131072, 2048))
    assert value.astype(mx.float32).mean(axis=1).tolist() == [0] * 63 + [3]
    assert sum(size for _, size in reads) == store.bytes_read == 64 * 8192
    assert (store.loads, store.cached_bytes) == (1, 0)


@pytest.mark.parametrize("rows", [[320], [-321], [0.5], [True, False]], ids=str)
def test_rows_outside_the_tensor_are_refused(llama, rows):
    with pytest.raises(IndexError, match="-320 to 319"):
        WeightStore(llama).get("lm_head.weight", rows=rows)


def test_cache_is_bounded_and_drops_the_least_recently_used(tmp_path):
    shapes = {"a": (256,), "b": (256,), "c": (256,), "large": (1024,)}
    store = WeightStore(save_checkpoint(tmp_path, random_weights(shapes)), cache_gb=1024 / GIB)
    first = store.get("a")
    for key in ("b", "a", "c", "large"):
        store.get(key)
    store.get("b", cache=False)
    assert (list(store.cache), store.cached_bytes, store.loads) == (["a", "c"], 1024, 5)
    assert store.get("a") is first
    store.clear()
    assert store.cached_bytes == 0 and store.get("a") is not first


def test_group_strips_its_prefix_and_reads_nothing_excluded(llama):
    store = WeightStore(llama)
    group = store.group("model.layers.1.", exclude=("mlp", "self_attn"))
    assert sorted(group) == ["input_layernorm.weight", "post_attention_layernorm.weight"]
    assert store.loads == 2


def test_cast_changes_floats_alone_and_refuses_overflow(tmp_path):
    weights = {**random_weights({"w": (5, 7)}, np.float32), "ids": np.arange(4), "huge": np.full(2, 1e9, BF16)}
    store, stored = WeightStore(save_checkpoint(tmp_path, weights), cast=mx.float16), load_weights(tmp_path)
    ours = {"w": store.get("w"), "rows": store.get("w", rows=[4, 0]), "ids": store.get("ids")}
    half = stored["w"].astype(mx.float16)
    assert differing(ours, {"w": half, "rows": half[mx.array([4, 0])], "ids": stored["ids"]}) == []
    with pytest.raises(ConvlibError, match="huge holds a value too large"):
        store.get("huge")


def test_the_next_group_is_read_while_the_caller_works(llama, monkeypatch):
    store, expected = WeightStore(llama), load_weights(llama)
    prefixes = [f"model.layers.{number}." for number in range(4)]
    started, real = {prefix: threading.Event() for prefix in prefixes}, WeightStore._read

    def spy(self, key):
        started[key[: len(prefixes[0])]].set()
        return real(self, key)

    monkeypatch.setattr(WeightStore, "_read", spy)
    for number, prefix in enumerate(store.prefetching(prefixes)):
        group = {prefix + name: value for name, value in store.group(prefix).items()}
        assert differing(group, {name: expected[name] for name in expected if name.startswith(prefix)}) == []
        assert [event.wait(30) for event in list(started.values())[: number + 2]] == [True] * min(number + 2, 4)
        assert not any(event.is_set() for event in list(started.values())[number + 2 :])
    assert store.loads == 4 * 9


def test_prefetches_that_are_never_taken_do_not_pile_up(llama):
    store, before = WeightStore(llama), mx.get_active_memory()
    for number in range(4):
        store.prefetch(f"model.layers.{number}.")
        store.get(next(key for key in reversed(store.index) if key.startswith(f"model.layers.{number}.")))
    assert store.bytes_read / 3 < mx.get_active_memory() - before < store.bytes_read / 2


@READERS
@pytest.mark.parametrize("prefetched", [False, True])
def test_a_file_cut_short_after_opening_is_an_error(tmp_path, reader, prefetched):
    store = WeightStore(save_checkpoint(tmp_path, random_weights({"w": (64, 64)})), reader=reader)
    before = store.fingerprint()
    assert WeightStore(tmp_path).fingerprint() == before
    os.truncate(tmp_path / "model.safetensors", 200)
    if prefetched:
        store.prefetch("w")
    with pytest.raises(ConvlibError, match="changed while it was being read"):
        store.get("w")
    assert store.fingerprint() != before


def test_bad_checkpoints_and_arguments(tmp_path, llama):
    with pytest.raises(FileNotFoundError):
        WeightStore(tmp_path)
    with pytest.raises(ValueError, match="mlx or memmap"):
        WeightStore(llama, reader="numpy")
    with pytest.raises(KeyError, match="lm_tail"):
        WeightStore(llama).get("lm_tail")
    for name in ("a", "b"):
        save_file(random_weights({"w": (2,)}), tmp_path / f"{name}.safetensors")
    with pytest.raises(ConvlibError, match=r"w is in both a\.safetensors and b\.safetensors"):
        WeightStore(tmp_path)
    os.truncate(tmp_path / "a.safetensors", LocalFile.open(tmp_path / "a.safetensors").size - 1)
    with pytest.raises(ConvlibError, match="1 byte shorter"):
        WeightStore(tmp_path)
