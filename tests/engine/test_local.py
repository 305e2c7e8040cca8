"""The executor: the same bytes and digests for any tiling and number of threads, within its budget."""

import os
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import xxhash

from convlib import ConvlibError
from convlib.engine.groups import group_segments
from convlib.engine.local import LocalExecutor
from convlib.engine.memory import MIB, MemoryPool
from convlib.engine.segments import Segment
from convlib.files import LocalFile
from convlib.formats.safetensors import file_parts
from convlib.tensor import base
from convlib.tensor.cast import cast
from convlib.tensor.encoding import encode
from convlib.tensor.layout import concatenate, slice_axis, transpose
from convlib.tensor.mlx_encoding import mlx_encoding
from convlib.tensor.stored import Stored
from tests.support.builds import command


def stored(path, array):
    path.write_bytes(b"gap" + array.tobytes())
    return Stored(array.shape, "F32", LocalFile.open(path), 3, path.name)


def execute(tensors, path, jobs):
    path.write_bytes(b"")
    offsets = np.cumsum([0, *(tensor.nbytes for tensor in tensors)])
    executor = LocalExecutor(512 * MIB, jobs)
    try:
        return executor.run([Segment(path, int(at), "name", t) for t, at in zip(tensors, offsets, strict=False)], int)
    finally:
        executor.close()


@pytest.mark.parametrize(("elements", "jobs"), [(1 << 20, 1), (7, 4), (100, 3), (1000, 8)])
def test_any_tiling_gives_numpys_bytes_and_whole_digests(tmp_path, monkeypatch, elements, jobs):
    monkeypatch.setattr(base, "TILE_ELEMENTS", elements)
    values = np.random.default_rng(0).standard_normal((3, 20, 48), np.float32)
    leaf = stored(tmp_path / "source", values)
    halves = [slice_axis(leaf, 1, 10), slice_axis(leaf, 1, 0, 10)]
    tensors = [cast(leaf, "F16"), transpose(leaf, (0, 2, 1)), concatenate(halves, 1), leaf, slice_axis(leaf, 0, 0, 0)]
    expected = [values.astype(np.float16), values.transpose(0, 2, 1), np.roll(values, 10, 1), values, values[:0]]
    written = execute(tensors, tmp_path / "output", jobs)
    assert (tmp_path / "output").read_bytes() == b"".join(array.tobytes() for array in expected)
    assert [each.output for each in written] == [xxhash.xxh3_64_hexdigest(array.tobytes()) for array in expected]
    assert {digest for each in written for digest in each.inputs} == {xxhash.xxh3_64_hexdigest(values.tobytes())}


def test_variants_and_their_digests_come_from_one_read(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "TILE_ELEMENTS", 1024)
    leaf = stored(tmp_path / "source", np.random.default_rng(0).standard_normal((64, 128), np.float32))
    read, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: read.append(preadv(*arguments)) or read[-1])
    execute([*encode(leaf, mlx_encoding(bits=4)), *encode(leaf, mlx_encoding(bits=8))], tmp_path / "output", 3)
    assert sum(read) == leaf.nbytes


def test_tiles_shrink_to_the_budget_and_one_that_cannot_is_refused(tmp_path):
    leaf = stored(tmp_path / "source", np.zeros((512, 1024), np.float32))
    writes = [Segment(tmp_path, 0, "wide", part) for part in encode(leaf, mlx_encoding(bits=4))]
    (small,), (large,) = group_segments(writes, MIB), group_segments(writes, 64 * MIB)
    assert small.tiling.memory <= MIB < large.tiling.memory
    with pytest.raises(ConvlibError, match="wide cannot be computed in smaller tiles"):
        next(group_segments(writes, 1000))


def test_the_pool_holds_a_tile_back_until_there_is_room():
    gate, entered = MemoryPool(100), threading.Event()

    def second():
        with gate.hold(60):
            entered.set()

    with gate.hold(60):
        (thread := threading.Thread(target=second)).start()
        assert not entered.wait(0.1)
    thread.join()
    assert entered.is_set()


def test_a_tensor_larger_than_the_cap_converts_under_it(tmp_path):
    weight = Stored((50_000, 4096), "BF16", None, 0, "weight")
    header = file_parts({"weight": weight}, {})[0]
    source = tmp_path / "model.safetensors"
    source.write_bytes(header)
    os.truncate(source, len(header) + weight.nbytes)
    arguments = [
        "--to",
        "safetensors",
        "--dtype",
        "float16",
        "--memory",
        "384M",
        "--jobs",
        "64",
        "-o",
        tmp_path / "out",
    ]
    process, peak = psutil.Popen(command("convlib", "convert", source, *arguments), stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    assert process.returncode == 0
    assert 30 * MIB < peak <= 384 * MIB < weight.nbytes
    (tmp_path / "out/model.safetensors").unlink()
