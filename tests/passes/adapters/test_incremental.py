import json

import pytest

from convlib.tasks import convert
from tests.support.adapters import PREFIX, lora_pairs, save_adapter
from tests.support.builds import computed, contents, make_project, rewritten, run, stamps
from tests.support.models import llama_config, llama_shapes, make_llama

MODULE = "model.layers.2.mlp.up_proj"
KEY = f"{PREFIX}{MODULE}.lora_A.weight"


@pytest.fixture
def pairs(tmp_path):
    make_llama(tmp_path / "base", num_hidden_layers=4)
    save_adapter(tmp_path / "tuned", pairs := lora_pairs(llama_shapes(llama_config(num_hidden_layers=4))))
    return pairs


@pytest.mark.parametrize("keys", [{"target": "mlx", "bits": 4}, {"target": "safetensors"}], ids=str)
def test_one_changed_layer_rewrites_one_shard(tmp_path, pairs, keys):
    def build(name):
        convert(tmp_path / "base", adapters=tmp_path / "tuned", shard_size="300K", output=tmp_path / name, **keys)
        return tmp_path / name

    before = stamps(output := build("out"))
    save_adapter(tmp_path / "tuned", pairs | {KEY: -pairs[KEY]})
    with computed() as names:
        build("out")
    shards = json.loads((output / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) > 4
    assert set(rewritten(output, before)) - {"conversion.json"} == {shards[f"{MODULE}.weight"]}
    assert {name.rpartition(".")[0] for name in names} == {MODULE}
    assert contents(output) == contents(build("clean"))


def test_doit_info_names_the_changed_tensor(tmp_path, pairs):
    make_project(tmp_path, '[bundle]\nsource = "base"\ntarget = "llm2vec"\nadapters = "tuned"\n')
    run("doit", "convert:bundle", cwd=tmp_path)
    save_adapter(tmp_path / "tuned", pairs | {KEY: -pairs[KEY]})
    assert f"{KEY} changed" in run("doit", "info", "convert:bundle", cwd=tmp_path, status=1)
