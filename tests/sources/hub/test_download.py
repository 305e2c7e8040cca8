"""The default mode, with huggingface_hub as the judge of what is left in its cache."""

import io
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from huggingface_hub.utils import WeakFileLock

from convlib.errors import Cancelled, ConvlibError
from convlib.sources.location import Location, open_model
from convlib.steps.base import complete
from tests.support.builds import contents
from tests.support.oracles import need_module
from tests.support.remote import converting, finished_pieces, until

THIRD, LAST = (f"model-0000{number}-of-00004.safetensors" for number in (3, 4))


def first_shard(hub):
    file = open_model(Location(repository=hub.name)).weight_files[0]
    hub.sent.clear()
    return file


def parts(hub):
    return list(hub.cache.glob("*/blobs/*.incomplete"))


def test_each_byte_is_fetched_once_into_a_cache_that_huggingface_hub_reads(hub):
    hub.build()
    assert hub.matches()
    assert hub.bytes_sent == hub.weight_bytes + 2 * hub.header_bytes
    scan = scan_cache_dir(hub.cache)
    assert not scan.warnings
    (revision,) = (revision for repository in scan.repos for revision in repository.revisions)
    assert contents(revision.snapshot_path) == contents(hub.source)
    assert try_to_load_from_cache(hub.name, LAST, hub.cache) == str(revision.snapshot_path / LAST)


def test_what_the_user_has_downloaded_is_used_and_kept(hub, stream):
    hub.build(output=hub.folder / "first")
    before = contents(hub.cache)
    hub.sent.clear()
    hub.build(stream=stream)
    assert hub.matches()
    assert not hub.sent
    assert contents(hub.cache) == before


def test_conversion_starts_before_every_shard_has_arrived(hub):
    first_shard(hub)
    hub.hold = lambda name, start: name == THIRD
    with ThreadPoolExecutor() as pool:
        build = pool.submit(hub.build)
        try:
            until(lambda: any(b"model.embed_tokens" in path.read_bytes() for path in finished_pieces(hub.output)))
        finally:
            hub.hold = lambda name, start: False
        build.result()
    assert hub.matches()


@pytest.mark.parametrize("fault", ["dropped", "garbled", "page", 403, 429, 503])
def test_a_passing_fault_is_overcome_in_silence(hub, fault, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    (handler,) = logging.getLogger("huggingface_hub").handlers
    monkeypatch.setattr(handler, "stream", terminal)
    file = first_shard(hub)
    hub.faults = [fault]
    complete(file.producer)
    assert not hub.faults and not file.producer.notes()
    assert file.local_path.read_bytes() == (hub.source / file.name).read_bytes()
    logging.getLogger("huggingface_hub.anything").warning("The caller's own.")
    assert terminal.getvalue() == "The caller's own.\n"


def test_a_file_that_keeps_arriving_wrong_is_refused_and_not_kept(hub):
    file = first_shard(hub)
    hub.faults = ["garbled"] * 100
    with pytest.raises(ConvlibError, match="wrong digest"):
        complete(file.producer)
    assert not file.local_path and not scan_cache_dir(hub.cache).warnings


def test_a_download_that_was_never_checked_is_not_trusted(hub):
    download = first_shard(hub).producer.download
    hub.faults = ["garbled"]
    download.run(Event())
    hub.build()
    assert hub.matches()


@pytest.mark.parametrize("xet", [False, True])
def test_a_stop_ends_the_transfer_and_leaves_no_part(hub, xet, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    file, stop = first_shard(hub), Event()
    assert list(file.producer.download.disk_needed.values()) == [file.size]
    hub.requests.clear()
    hub.offers_xet, hub.hold = xet, lambda name, start: True
    with ThreadPoolExecutor() as pool:
        running = pool.submit(file.producer.download.run, stop)
        until(lambda: any(each.on_storage and ("reconstructions" in each.path) == xet for each in hub.requests))
        stop.set()
        with pytest.raises(Cancelled):
            running.result(timeout=60)
    hub.hold = lambda name, start: False
    # The library holds this for as long as it transfers.
    with WeakFileLock(hub.cache / ".locks" / "models--acme--tiny" / f"{file.remote.digest}.lock", timeout=60):
        assert not parts(hub) and not file.local_path


def test_dead_parts_are_removed_and_live_ones_are_not(hub):
    file = first_shard(hub)
    blobs, locks = file.remote.blob.parent, hub.cache / ".locks" / file.remote.repository.folder.name
    live = blobs / "aa.12345678.incomplete"
    for part in (live, blobs / "bb.12345678.incomplete", blobs / f"{file.remote.digest}.convlib.incomplete"):
        part.write_bytes(b"part")
    with WeakFileLock(locks / "aa.lock"):
        complete(file.producer)
    assert parts(hub) == [live]


@pytest.mark.parametrize("own", [{}, {"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "3gb"}])
def test_xet_takes_our_bound_unless_the_user_gave_one(hub, own, monkeypatch):
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    complete(first_shard(hub).producer)
    settings = need_module("hf_xet").XetConfig()
    size, each, limit = (settings.get(f"reconstruction.download_buffer_{x}") for x in ("size", "perfile_size", "limit"))
    if own:
        assert limit == 3e9 and "HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_SIZE" not in os.environ
    else:
        assert size + each <= limit == 128e6


def test_reading_weights_downloads_no_file(hub):
    name = "model.norm.weight"
    tensor = open_model(Location(repository=hub.name)).tensors[name]
    hub.sent.clear()
    assert tensor.numpy().tobytes() == hub.weights[name].tobytes()
    assert hub.bytes_sent == tensor.nbytes


def test_too_little_disk_for_the_download_is_refused_at_once(hub, monkeypatch):
    free = 2.5 * hub.weight_bytes
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": int(free)}))
    with pytest.raises(ConvlibError, match="bytes of disk"):
        hub.build()
    assert hub.bytes_sent == hub.header_bytes


@pytest.mark.parametrize(("stream", "how"), [(False, signal.SIGINT), (True, signal.SIGKILL)])
def test_a_stopped_build_fetches_only_the_remainder(hub, stream, how):
    first_shard(hub)
    hub.hold = lambda name, start: name == THIRD
    with converting(*hub.arguments, *["--stream"] * stream) as process:
        until(lambda: any(b"model.embed_tokens" in path.read_bytes() for path in finished_pieces(hub.output)))
        process.send_signal(how)
        # The stalled replies never end, so this fails if stopping waits for them.
        assert "Traceback" not in process.communicate(timeout=60)[1]
    finished = [name for name in hub.weights if any(f'"{name}"' in p.read_text() for p in finished_pieces(hub.output))]
    hub.hold = lambda name, start: False
    hub.sent.clear()
    hub.build(stream=stream)
    assert hub.matches()
    assert 0 < hub.bytes_sent <= hub.weight_bytes + hub.header_bytes - sum(hub.weights[n].nbytes for n in finished)
