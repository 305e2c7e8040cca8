"""Copies in the Hub's cache that are not what the Hub lists."""

import os
import shutil

import pytest
from huggingface_hub import scan_cache_dir, snapshot_download

from convlib.errors import ConvlibError
from convlib.sources.hub import blob
from tests.support.builds import contents
from tests.support.remote import until

LAST = "model-00004-of-00004.safetensors"
EDITS = {
    "values": lambda data: data[:-2] + b"\x00\x42",
    "header": lambda data: data[:8] + b"?" + data[9:],
    "size": lambda data: data[:-1],
}


@pytest.fixture
def snapshot(hub):
    """As `hf download` leaves it."""
    snapshot_download(hub.name, endpoint=hub.url, cache_dir=hub.cache)
    hub.sent.clear()
    return next(hub.cache.glob("*/snapshots/*"))


@pytest.fixture
def hashed(monkeypatch):
    """The weight files that are hashed, in order."""
    names, has_digest = [], blob.has_digest

    def spy(remote, *rest):
        if remote.path.endswith(".safetensors"):
            names.append(remote.path)
        return has_digest(remote, *rest)

    monkeypatch.setattr(blob, "has_digest", spy)
    return names


def edit(link, change):
    """Change the blob, and put its mtime back, as `cp -p` would."""
    before, data = link.stat(), change(link.read_bytes())

    def write():
        link.write_bytes(data)
        os.utime(link, ns=(before.st_atime_ns, before.st_mtime_ns))
        return link.stat().st_ctime_ns > link.lstat().st_ctime_ns

    until(write)
    return data


def test_a_warm_cache_is_not_hashed_and_a_touched_file_is_hashed_once(hub, snapshot, hashed, stream):
    hub.build(stream=stream, output=hub.folder / "first")
    assert not hashed
    edit(snapshot / LAST, bytes)
    for name in ("second", "third"):
        hub.build(stream=stream, output=hub.folder / name)
    assert hashed == [LAST]
    assert hub.bytes_sent <= hub.header_bytes


@pytest.mark.parametrize("change", EDITS)
def test_a_damaged_blob_is_fetched_again_and_its_bytes_are_kept(hub, snapshot, change):
    edited = edit(snapshot / LAST, EDITS[change])
    (note,) = (note for note in hub.build().notes if f"{LAST} of acme/tiny was edited or damaged" in note)
    assert hub.matches()
    assert contents(snapshot) == contents(hub.source)
    (kept,) = hub.cache.glob(f"*/replaced/*/{LAST}")
    assert kept.read_bytes() == edited and str(kept) in note
    assert not scan_cache_dir(hub.cache).warnings


@pytest.mark.parametrize("change", EDITS)
def test_a_streamed_build_reads_past_a_damaged_blob_and_leaves_it(hub, snapshot, change):
    edited = edit(snapshot / LAST, EDITS[change])
    hub.build(stream=True)
    assert hub.matches()
    assert {name for name, _, _ in hub.sent} == {LAST}
    assert (snapshot / LAST).read_bytes() == edited


def test_a_header_that_another_program_downloaded_garbled_is_repaired(hub):
    hub.faults = ["garbled"]
    snapshot_download(hub.name, endpoint=hub.url, cache_dir=hub.cache)
    hub.build()
    assert hub.matches()


def test_an_edited_config_is_neither_trusted_nor_replaced(hub, snapshot):
    edited = edit(snapshot / "config.json", bytes.swapcase)
    with pytest.raises(ConvlibError, match=r"config\.json of acme/tiny was edited or damaged"):
        hub.build()
    assert (snapshot / "config.json").read_bytes() == edited


def test_offline_a_touched_blob_is_used_and_a_damaged_one_is_refused(hub, snapshot, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.close()
    edit(snapshot / LAST, bytes)
    hub.build()
    assert hub.matches()
    shutil.rmtree(hub.output)
    edited = edit(snapshot / LAST, EDITS["values"])
    with pytest.raises(ConvlibError, match=r"edited or damaged.*Run again when the Hub can be reached"):
        hub.build()
    assert (snapshot / LAST).read_bytes() == edited
