"""Work that reads a Hub model's values, and the repair of outputs that were built from wrong bytes."""

import codecs
import shutil

import pytest
from huggingface_hub import snapshot_download

from convlib.sources.location import Location, open_model
from convlib.tasks import convert
from convlib.tasks.verify import verify
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import contents, make_project, run
from tests.support.models import llama_config, load_weights, save_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def publish_tied(hub, changed_rows):
    head = hub.weights[EMBEDDING].copy()
    head[changed_rows] *= 2
    folder = shutil.copytree(hub.source, hub.folder / "tied")
    config = llama_config(num_hidden_layers=4, tie_word_embeddings=True)
    hub.publish(save_checkpoint(folder, hub.weights | {HEAD: head}, config, shards=4))
    return folder


@pytest.mark.parametrize("changed_rows", [[105, 106], []])
def test_a_tied_models_stored_head_is_judged_on_the_first_run_as_it_is_locally(hub, stream, changed_rows):
    (local,) = convert(publish_tied(hub, changed_rows), "mlx", bits=4, output=hub.folder / "local")
    convert(hub.name, "mlx", bits=4, stream=stream, output=hub.output)
    assert (HEAD in load_weights(hub.output)) == bool(changed_rows)
    for name in ("model.safetensors", "config.json"):
        assert contents(hub.output)[name] == contents(local.output)[name]
    hub.sent.clear()
    assert not convert(hub.name, "mlx", bits=4, stream=stream, output=hub.output)[0].built
    assert not hub.sent


def test_a_streamed_comparison_fetches_the_head_and_the_embedding_side_by_side(hub):
    publish_tied(hub, [])
    open_model(Location(repository=hub.name), stream=True)
    waiting = set()
    # No reply ends until both have been asked for.
    hub.hold = lambda name, start: waiting.add(name) or len(waiting) < 2
    hub.sent.clear()
    hub.build(stream=True)
    assert hub.bytes_sent <= hub.weight_bytes + 2 * hub.weights[HEAD].nbytes


def test_a_garbled_range_is_repaired_once_verify_has_found_it(hub):
    open_model(Location(repository=hub.name), stream=True)
    hub.faults = [None] * 10 + ["garbled"]
    hub.build(stream=True)
    assert not hub.matches()
    run("convlib", "verify", hub.output, "--source", hub.name, status=1)
    hub.sent.clear()
    run("convlib", "convert", *hub.arguments, "--stream")
    assert hub.matches()
    assert hub.bytes_sent <= hub.weights[HEAD].nbytes


def test_damage_that_moved_no_timestamp_is_found_by_verify_and_repaired_in_every_output(hub, stream, capsys):
    snapshot_download(hub.name, endpoint=hub.url, cache_dir=hub.cache)
    (link,) = hub.cache.glob("*/snapshots/*/model-00004-of-00004.safetensors")
    link.write_bytes(link.read_bytes()[:-2] + b"\x00\x42")
    # As if it had arrived so.
    target = link.readlink()
    link.unlink()
    link.symlink_to(target)
    outputs = [hub.folder / "other", hub.output]
    for output in outputs:
        hub.build(stream=stream, output=output)
    assert not hub.matches()
    assert verify(outputs[0]) == 1
    assert "edited or damaged" in " ".join(capsys.readouterr().out.split())
    for output in outputs:
        hub.build(stream=stream, output=output)
    assert hub.matches() and contents(outputs[0]) == contents(hub.output)
    # A streamed build has left the damaged copy where it is.
    assert verify(hub.output) == (1 if stream else 0)
    assert not hub.build(stream=stream).built


def test_a_side_file_loses_its_byte_order_mark_as_a_local_one_does(hub, stream):
    marked = shutil.copytree(hub.source, hub.folder / "marked")
    for name in ("config.json", "tokenizer_config.json"):
        (marked / name).write_bytes(codecs.BOM_UTF8 + (marked / name).read_bytes())
    hub.publish(marked)
    hub.build(stream=stream)
    assert hub.matches()


def test_doit_lists_the_downloads_and_cleans_none_of_them(hub):
    make_project(hub.folder, f'[tiny]\nsource = "{hub.name}"\ntarget = "safetensors"\noutput = "output"\n')
    assert "download:model-00004-of-00004.safetensors" in run("doit", "list", "--all", "convert:tiny", cwd=hub.folder)
    run("doit", "convert:tiny", cwd=hub.folder)
    before = contents(hub.cache)
    run("doit", "clean", "--clean-dep", "convert:tiny", cwd=hub.folder)
    assert not list(hub.output.glob("*.safetensors"))
    assert contents(hub.cache) == before


def test_a_streamed_merge_samples_a_few_ranges_beyond_the_weights(hub):
    shapes = {name: weight.shape for name, weight in hub.weights.items()}
    adapter = save_adapter(hub.folder / "adapter", lora_pairs(shapes))
    result = hub.build(stream=True, adapters=[adapter])
    assert any("survives" in note for note in result.notes)
    assert hub.weight_bytes < hub.bytes_sent < 1.2 * hub.weight_bytes
    assert not hub.cache.exists()
