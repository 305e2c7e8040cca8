"""Planning from the Hub: revisions, refusals, and working offline."""

import shutil

import pytest
from huggingface_hub import snapshot_download

from convlib.errors import ConvlibError
from convlib.sources.location import Location, open_model
from tests.support.builds import run
from tests.support.models import make_llama


def test_a_dry_run_fetches_headers_and_no_weights(hub):
    assert "model-00001-of" in run("convlib", "convert", *hub.arguments, "--dry-run")
    assert hub.bytes_sent == hub.header_bytes
    assert not hub.output.exists()


def test_a_pinned_build_with_nothing_to_do_asks_nothing_and_imports_no_client(hub, stream):
    hub.build(revision=hub.commit, stream=stream)
    hub.requests.clear()
    flags = ["--revision", hub.commit, *["--stream"] * stream]
    imports = run("convlib", "convert", *hub.arguments, *flags, PYTHONPROFILEIMPORTTIME="1")
    assert "convlib.sources.hub" in imports and "huggingface_hub" not in imports
    assert not hub.requests


@pytest.mark.parametrize("outage", ["switch", "unplugged", "busy", "deleted"])
def test_a_finished_build_is_up_to_date_offline(hub, stream, outage, monkeypatch):
    hub.build(stream=stream)
    if outage == "switch":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    elif outage == "busy":
        hub.refusal = 503, None
    elif outage == "deleted":
        hub.refusal = 401, "RepoNotFound"
    else:
        hub.close()
    result = hub.build(stream=stream)
    assert not result.built
    assert f"is taken at {hub.commit[:12]}" in result.notes[0]


def test_the_hubs_cache_is_enough_when_ours_is_deleted(hub):
    hub.build()
    hub.close()
    shutil.rmtree(hub.folder / "cache")
    assert not hub.build().built


@pytest.mark.parametrize("refusal", [(401, None), (403, "GatedRepo"), (404, "RepoNotFound"), (404, "RevisionNotFound")])
def test_a_complete_cache_is_used_when_the_hub_refuses(hub, refusal):
    snapshot_download(hub.name, endpoint=hub.url, cache_dir=hub.cache)
    hub.refusal = refusal
    assert any(note.startswith("The Hub refuses") for note in hub.build().notes)
    assert hub.matches()


@pytest.mark.parametrize("listed", [True, False])
def test_an_incomplete_cache_is_not_used_when_the_hub_refuses(hub, listed):
    open_model(Location(repository=hub.name))
    if not listed:
        shutil.rmtree(hub.folder / "cache")
    hub.refusal = 403, "GatedRepo"
    with pytest.raises(ConvlibError, match="is gated"):
        hub.build()


def test_a_branch_is_followed_and_a_commit_is_not(hub, stream):
    hub.build(stream=stream)
    make_llama(hub.folder / "newer", shards=4, num_hidden_layers=4, seed=1)
    hub.publish(hub.folder / "newer")
    assert not hub.build(revision=hub.commit, stream=stream).built
    hub.build(stream=stream)
    assert hub.matches(hub.folder / "newer")


def test_a_commit_that_changes_no_weights_fetches_none(hub, stream):
    hub.build(stream=stream)
    (shutil.copytree(hub.source, hub.folder / "newer") / "LICENSE").write_text("MIT")
    hub.publish(hub.folder / "newer", "refs/pr/1")
    hub.sent.clear()
    assert sorted(hub.build(revision="refs/pr/1", stream=stream).built) == ["LICENSE", "conversion.json"]
    assert not hub.sent


@pytest.mark.parametrize("part", ["parts/text", "parts/text/model.safetensors"])
def test_a_folder_or_file_of_a_repository(hub, part):
    make_llama(hub.folder / "nested" / "parts" / "text", seed=2)
    hub.publish(hub.folder / "nested")
    hub.build(f"{hub.name}:{part}")
    assert hub.matches(hub.folder / "nested" / part)
    with pytest.raises(ConvlibError, match="Did you mean 'parts/text'"):
        hub.build(f"{hub.name}:parts/txt")


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, None), "not a folder or file here.*Check the spelling.*hf auth login"),
        ((404, "RepoNotFound"), "not a folder or file here.*no such model"),
        ((401, "GatedRepo"), "is gated. Ask for access at http"),
        ((403, None), "your token may read it"),
        ((404, "RevisionNotFound"), "has no revision 'main'"),
        ((500, None), "not a folder or file here.*answers 500"),
        ((200, None), "not a folder or file here.*cannot be reached"),
    ],
)
def test_a_refusal_says_what_to_do(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(ConvlibError, match=message):
        hub.build()


def test_a_mistyped_path_gets_one_line_online_and_offline(hub):
    arguments = ["convlib", "convert", "models/lama", *hub.arguments[1:]]
    assert "models/lama is not a folder or file here, and the Hub" in run(*arguments, status=None)
    hub.close()
    assert "models/lama is not a folder or file here, nor in the Hub's cache" in run(*arguments, status=None)


def test_a_gated_model_opens_with_the_token_which_goes_to_the_hub_alone(hub, stream, monkeypatch):
    hub.token = "hf_granted"
    with pytest.raises(ConvlibError, match="is gated"):
        hub.build(stream=stream)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.build(stream=stream)
    assert hub.matches()
    assert {request.token for request in hub.requests if request.on_storage} == {None}


@pytest.mark.parametrize("change", [{"path": "../../escape.json"}, {"oid": "../escape"}, {"size": -1}])
def test_a_listing_cannot_steer_writes(hub, change):
    hub.commits[hub.commit]["tokenizer.json"] |= change
    with pytest.raises(ConvlibError, match="malformed entry"):
        open_model(Location(repository=hub.name))
    assert not hub.cache.exists()
