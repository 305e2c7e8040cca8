"""The default mode, with huggingface_hub as the judge of what is left in its cache."""

import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from convlib.errors import ConvlibError
from convlib.sources.location import Location, open_model
from tests.support.builds import contents
from tests.support.remote import converting, finished_pieces, until

THIRD, LAST = (f"model-0000{number}-of-00004.safetensors" for number in (3, 4))


def first_shard(hub):
    file = open_model(Location(repository=hub.name)).weight_files[0]
    hub.sent.clear()
    return file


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


@pytest.mark.parametrize(("name", "edit"), [("config.json", bytes.swapcase), (LAST, lambda data: data[:-1])])
def test_an_edited_copy_in_the_cache_is_neither_trusted_nor_deleted(hub, name, edit):
    hub.build(output=hub.folder / "first")
    (path,) = hub.cache.glob(f"*/snapshots/*/{name}")
    path.write_bytes(edited := edit(path.read_bytes()))
    with pytest.raises(ConvlibError, match=f"{name} of acme/tiny was edited or damaged"):
        hub.build()
    assert path.read_bytes() == edited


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


def test_a_wrong_digest_is_fetched_again_and_then_refused(hub):
    file = first_shard(hub)
    hub.faults = ["garbled"] * 10_000
    with pytest.raises(ConvlibError, match="wrong digest"):
        file.wait_until_ready(Event())
    assert not file.local_path
    hub.faults = ["garbled"]
    file.wait_until_ready(Event())
    assert file.local_path.read_bytes() == (hub.source / file.name).read_bytes()


def test_a_stopped_download_resumes_within_its_file(hub):
    file, stop = first_shard(hub), Event()
    assert list(file.disk_needed.values()) == [file.size]
    hub.hold = lambda name, start: start >= 100_000
    file.fetch_ahead(stop)
    until(lambda: list(file.disk_needed.values()) == [file.size - 100_000])
    stop.set()
    file.wait_until_ready(stop)
    hub.hold = lambda name, start: False
    file.wait_until_ready(Event())
    assert file.read() == (hub.source / file.name).read_bytes()
    assert sum(end - start for _, start, end in hub.sent if start < 100_000) == 100_000
    assert not file.disk_needed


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
