"""Builds on a real Dask scheduler, with worker processes on loopback."""

import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import convlib
from convlib.engine import cluster as module
from convlib.engine import worker
from convlib.engine.cluster import ClusterExecutor
from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.builds import contents, run
from tests.support.hub import StandInHub
from tests.support.models import llama_config, make_llama, save_checkpoint
from tests.support.oracles import need_module
from tests.support.remote import Cluster, converting, finished_pieces, until

KEYS = {"target": "safetensors", "dtype": "float16", "shard_size": "300K"}
FLAGS = ["--to", "safetensors", "--dtype", "float16", "--shard-size", "300K"]
MEMORY = 512 << 20


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A streamed source lets a test stall the workers half way, by holding back a shard."""
    hub = StandInHub()
    hub.source = tmp_path_factory.mktemp("source")
    hub.weights = make_llama(hub.source, shards=4, num_hidden_layers=4)
    hub.publish(hub.source)
    with closing(hub), pytest.MonkeyPatch.context() as patch:
        for name, value in hub.environment(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        hub.expected = contents(
            convert(hub.name, **KEYS, stream=True, output=tmp_path_factory.mktemp("local"))[0].output
        )
        yield hub


@pytest.fixture(scope="module")
def shared_cluster(hub, tmp_path_factory):
    need_module("distributed")
    with closing(Cluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, hub):
    """Two live workers."""
    alive = sum(process.poll() is None for process in shared_cluster.workers.values())
    shared_cluster.add_workers(*(f"w{len(shared_cluster.workers) + number}" for number in range(2 - alive)))
    yield shared_cluster
    hub.hold = lambda name, start: False


def stall_workers(hub):
    """Returns the list that fills once a worker is stuck in the middle of the model."""
    stalled = []
    hub.hold = lambda name, start: name.startswith("model-00003") and not stalled.append(name)
    return stalled


def computing_worker(cluster):
    from distributed import Client

    with Client(cluster.address, set_as_default=False) as client:
        states = client.run(lambda dask_worker: (dask_worker.name, dask_worker.state.executing_count))
    return next((cluster.workers[name] for name, count in states.values() if count), None)


def stop(process):
    process.kill()
    process.wait()


@pytest.mark.parametrize("keys", [{"target": "mlx", "bits": [4, 8]}, {"target": "gguf", "quant": ["Q4_K_M", "Q8_0"]}])
def test_the_same_bytes_as_a_local_build(cluster, tmp_path, keys, monkeypatch):
    make_llama(tmp_path / "source", hidden_size=256, intermediate_size=512)
    local = convert(tmp_path / "source", **keys, output=tmp_path / "local" / "{variant}")
    monkeypatch.setattr(module, "SMALLEST_BATCH", 1)
    # If the client computed, this would fail.
    monkeypatch.setattr("convlib.tensor.encoding.Part.compute", None)
    remote = convert(tmp_path / "source", **keys, scheduler=cluster.address, output=tmp_path / "remote" / "{variant}")
    assert [contents(result.output) for result in remote] == [contents(result.output) for result in local]
    assert not list(tmp_path.rglob("*.private"))
    again = convert(tmp_path / "source", **keys, output=tmp_path / "remote" / "{variant}")
    assert not any(result.built for result in again)


def test_a_killed_workers_part_is_done_again(cluster, hub, tmp_path):
    stalled = stall_workers(hub)
    with ThreadPoolExecutor() as pool:
        build = pool.submit(convert, hub.name, **KEYS, stream=True, scheduler=cluster.address, output=tmp_path)
        try:
            until(lambda: stalled or build.done())
            stop(until(lambda: computing_worker(cluster)))
        finally:
            hub.hold = lambda name, start: False
        build.result()
    assert contents(tmp_path) == hub.expected
    assert not list(tmp_path.rglob("*.private"))


def test_a_killed_client_resumes_and_its_stale_worker_harms_nothing(cluster, hub, tmp_path):
    stalled = stall_workers(hub)
    with converting(hub.name, *FLAGS, "--stream", "--scheduler", cluster.address, "-o", tmp_path):
        until(lambda: stalled and finished_pieces(tmp_path))
    stale = until(lambda: computing_worker(cluster))
    stale.send_signal(signal.SIGSTOP)
    try:
        hub.hold = lambda name, start: False
        convert(hub.name, **KEYS, stream=True, output=tmp_path)
        published = {path: path.stat().st_ctime_ns for path in tmp_path.glob("*.safetensors")}
    finally:
        stale.send_signal(signal.SIGCONT)
    until(lambda: not computing_worker(cluster))
    assert contents(tmp_path) == hub.expected
    assert published == {path: path.stat().st_ctime_ns for path in published}


def test_a_killed_client_resumes_on_the_cluster(cluster, hub, tmp_path):
    stalled = stall_workers(hub)
    with converting(hub.name, *FLAGS, "--stream", "--scheduler", cluster.address, "-o", tmp_path):
        until(lambda: stalled and finished_pieces(tmp_path))
    hub.hold = lambda name, start: False
    convert(hub.name, **KEYS, stream=True, scheduler=cluster.address, output=tmp_path)
    assert contents(tmp_path) == hub.expected


def test_a_bad_value_is_named_as_it_is_locally(cluster, hub, tmp_path):
    weights = hub.weights | {"lm_head.weight": np.full_like(hub.weights["lm_head.weight"], 1e30)}
    save_checkpoint(tmp_path / "source", weights, llama_config(num_hidden_layers=4))
    arguments = ["convlib", "convert", tmp_path / "source", *FLAGS, "--scheduler", cluster.address]
    assert "lm_head.weight" in run(*arguments, "-o", tmp_path / "output", status=None)


def test_bytes_that_change_on_the_way_are_refused(cluster, hub, tmp_path, monkeypatch):
    move = ClusterExecutor._move

    def damaged(self, private, *rest):
        private.write_bytes(bytes(private.stat().st_size))
        move(self, private, *rest)

    monkeypatch.setattr(ClusterExecutor, "_move", damaged)
    with pytest.raises(ConvlibError, match="changed on its way from a worker"):
        convert(hub.source, **KEYS, scheduler=cluster.address, output=tmp_path)
    assert not contents(tmp_path)


def test_a_worker_with_another_version_is_refused_before_any_work(cluster, hub, tmp_path):
    other = tmp_path / "other" / "convlib"
    shutil.copytree(Path(convlib.__file__).parent, other, ignore=shutil.ignore_patterns("__pycache__"))
    with (other / "__init__.py").open("a") as file:
        file.write('__version__ = "0.0.1"\n')
    cluster.add_workers("old", PYTHONPATH=str(other.parent))
    try:
        with pytest.raises(ConvlibError, match=r"The worker tcp://\S+ has convlib 0\.0\.1"):
            convert(hub.source, **KEYS, scheduler=cluster.address, output=tmp_path / "output")
    finally:
        stop(cluster.workers["old"])
    assert not finished_pieces(tmp_path / "output")


def test_a_worker_checks_the_version_again_with_each_task(cluster, tmp_path):
    with closing(ClusterExecutor(cluster.address, MEMORY)) as executor, pytest.raises(ConvlibError, match=r"has 0\.0"):
        executor._client.submit(worker.compute, "0.0", b"", tmp_path / "x", MEMORY).result()


@pytest.mark.parametrize("name", ["only-here", "scheduler.json"])
def test_a_worker_that_sees_no_file_or_another_is_refused(cluster, tmp_path, monkeypatch, name):
    # The workers run in another folder, so a relative path stands for a disk that they lack.
    monkeypatch.chdir(tmp_path)
    Path(name).write_text("ours")
    with closing(ClusterExecutor(cluster.address, MEMORY)) as executor:
        executor.check([tmp_path / name])
        with pytest.raises(ConvlibError, match=f"does not see {name} as this machine does"):
            executor.check([Path(name)])


def test_no_scheduler_is_one_line(hub, tmp_path):
    need_module("distributed")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        message = run("convlib", "convert", hub.source, *FLAGS, "--scheduler", address, "-o", tmp_path, status=None)
    assert f"No Dask scheduler answers at {address}" in message


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ConvlibError, match=r"pip install '\.\[cluster\]'"):
        ClusterExecutor("unused", MEMORY)


def test_no_workers_and_a_lost_scheduler_are_one_line_each(hub, tmp_path, monkeypatch):
    need_module("distributed")
    monkeypatch.setattr(module, "WORKER_SECONDS", 0.2)
    with closing(Cluster(tmp_path)) as cluster:
        with pytest.raises(ConvlibError, match="has no workers"):
            ClusterExecutor(cluster.address, MEMORY)
        cluster.add_workers("only")
        stalled = stall_workers(hub)
        with converting(hub.name, *FLAGS, "--stream", "--scheduler", cluster.address, "-o", tmp_path / "out") as client:
            until(lambda: stalled)
            stop(cluster.scheduler)
            message = client.communicate(timeout=60)[1]
        hub.hold = lambda name, start: False
    assert message.count("\n") == 1 and "was lost. Run again" in message, message
