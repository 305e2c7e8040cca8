"""Kills, edits, damage, a lost cache and a full disk, in a seeded mix over every target and a chain of recipes.

TORTURE_STEPS sets the number of steps in all, and TORTURE_SEED the mix.
"""

import contextlib
import io
import json
import os
import random
import shutil
from itertools import count

import numpy as np
import pytest

from convlib import ConvlibError, files
from convlib.cache import cache_folder
from convlib.tasks import api, convert
from convlib.tasks.boundary import system_faults
from convlib.tasks.chains import Chains
from convlib.tasks.recipes import read_recipes
from convlib.tasks.selection import Catalogue
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import contents, flip_bit, visible
from tests.support.faults import disk_full_from, killed_at
from tests.support.models import llama_config, llama_shapes, random_weights, save_checkpoint, save_tokenizer
from tests.support.runtime import drafter_model, h3_model

STEPS = int(os.environ.get("TORTURE_STEPS", 140))
SEED = int(os.environ.get("TORTURE_SEED", 0))
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def llama_model():
    config = llama_config(torch_dtype="bfloat16", hidden_size=256, intermediate_size=512)
    return config, random_weights(llama_shapes(config))


# Each target's model, the files that its loader opens first, and the recipes that edits move between.
WORLDS = {
    "mlx": (llama_model, "config.json", [{"bits": 4}, {"bits": 4, "rules": "down_proj=8", "shard_size": "900K"}, {}]),
    "safetensors": (llama_model, "config.json", [{}, {"shard_size": "900K"}, {"dtype": "float16", "shard_size": "1M"}]),
    "gguf": (
        llama_model,
        "*.gguf",
        [{"quant": "Q8_0"}, {"quant": "Q8_0", "rules": "attn_v=F16"}, {"quant": "Q8_0", "rules": "ffn_up=Q4_0"}],
    ),
    "llm2vec": (llama_model, "MANIFEST.json", [{}, {"quant": "Q8_0"}, {"pack": True}, {"provenance": "embedded"}]),
    "h3": (h3_model, "config.json", [{"bits": 4}, {"bits": 8, "shard_size": "300K"}]),
    "dflash": (drafter_model, "config.json", [{"bits": 4}, {}]),
}


class World:
    def __init__(self, target, folder):
        model, self.marker, self.recipes = WORLDS[target]
        self.target, self.folder, self.output = target, folder, folder / "output"
        self.random = random.Random(f"{SEED} {target}")
        self.config, self.weights = model()
        self.pairs = lora_pairs({name: array.shape for name, array in self.weights.items()})
        self.keys = self.recipes[0]
        self.published = self.expected = None
        self.damaged = False
        self.save_source()
        save_tokenizer(folder / "source")
        save_adapter(folder / "adapter", self.pairs)
        save_adapter(folder / "branch", self.pairs)

    def build(self, output=None):
        keys = {"branch_adapter": self.folder / "branch"} if self.target == "llm2vec" else {}
        keys |= {"adapters": self.folder / "adapter", "jobs": self.random.randint(1, 3), **self.keys}
        return convert(self.folder / "source", self.target, output=output or self.output, **keys)

    def clean_build(self):
        if self.expected is None:
            shutil.rmtree(self.folder / "clean", ignore_errors=True)
            self.expected = contents(self.build(self.folder / "clean")[0].output)
        return self.expected

    def save_source(self):
        for old in self.folder.glob("source/model*"):
            old.unlink()
        save_checkpoint(self.folder / "source", self.weights, self.config, self.random.randint(1, 3))
        self.expected = None

    def check_whole_or_unloadable(self):
        left, new = contents(self.output), self.clean_build()
        if left == new:
            self.published, self.damaged = new, False
        elif any(self.output.glob(self.marker)) and not self.damaged:
            # The model itself stays loadable while only conversion.json is replaced.
            builds = [build | {"conversion.json": None} for build in (self.published, new) if build]
            assert left | {"conversion.json": None} in builds

    def step_build(self):
        self.build()
        assert contents(self.output) == self.clean_build()
        self.check_whole_or_unloadable()

    def step_kill(self):
        self.clean_build()
        killed_at(int(self.random.expovariate(1 / 50)), self.build)
        self.check_whole_or_unloadable()

    def step_fill_the_disk(self):
        self.clean_build()
        with contextlib.suppress(ConvlibError), disk_full_from(int(self.random.expovariate(1 / 30))):
            self.build()
        self.check_whole_or_unloadable()

    def step_edit_the_source(self):
        name = self.random.choice(sorted(self.weights))
        self.weights[name] = np.negative(self.weights[name])
        self.save_source()

    def step_edit_the_adapter(self):
        name = self.random.choice(sorted(self.pairs))
        self.pairs[name] = self.pairs[name] * 1.25
        save_adapter(self.folder / "adapter", self.pairs)
        self.expected = None

    def step_edit_the_recipe(self):
        self.keys, self.expected = self.random.choice(self.recipes), None

    def step_damage_an_output(self):
        self.damage(list(visible(self.output).values()))
        self.damaged = True

    def step_damage_the_state(self):
        paths = [*self.output.glob(".convlib/staged/*"), *self.output.glob(".convlib/receipts/*")]
        # With both its receipt and conversion.json gone, nothing says that a file is ours, and it is rightly refused.
        self.damage(paths, delete=False)

    def step_delete_the_cache(self):
        for kind in (self.folder / "cache").iterdir():
            if not kind.is_symlink():
                shutil.rmtree(kind)

    def damage(self, paths, delete=True):
        if paths := sorted(path for path in paths if path.stat().st_size):
            path = self.random.choice(paths)
            at = self.random.randrange(path.stat().st_size)
            ways = [lambda: flip_bit(path, at), lambda: os.truncate(path, at), path.unlink]
            self.random.choice(ways if delete else ways[:2])()


class ChainWorld(World):
    """One recipe merges into a tied model that stores its head too, which takes Steps. A second reads its output."""

    def __init__(self, folder):
        super().__init__("mlx", folder)
        self.config["tie_word_embeddings"] = True
        self.weights["lm_head.weight"] = self.weights["model.embed_tokens.weight"].copy()
        self.save_source()

    def build(self, output=None):
        merged = (output or self.output).with_suffix(".merged")
        if output:
            shutil.rmtree(merged, ignore_errors=True)
        # Outputs record their source's name, so both chains use the same one.
        first = {"source": "source", "adapters": "adapter", "target": "safetensors", "output": f"{merged}/model"}
        second = {"source": f"{merged}/model", "output": str(output or self.output), **self.keys}
        tables = {"merged": first | {"shard_size": "1M"}, "small": second}
        text = "".join(
            f"[{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items())
            for name, keys in tables.items()
        )
        # The disk may be full, for convlib's calls.
        with open(self.folder / "recipes.toml", "w") as file:
            file.write(text)
        chains = Chains(catalogue := Catalogue(read_recipes(self.folder / "recipes.toml"), {}))
        chains.add(catalogue.select("small"))
        with system_faults():
            results = api.build(chains.variants, io.StringIO())
        return sorted(results, key=lambda result: result.output.name == "model")

    def step_damage_the_first_output(self):
        self.damage(list(visible(self.output.with_suffix(".merged") / "model").values()))


@pytest.mark.parametrize("target", [*WORLDS, "chain"])
def test_every_step_leaves_a_whole_or_unloadable_build_and_the_last_equals_a_clean_one(target, tmp_path, monkeypatch):
    # The compiled kernels are shared, since compiling them again would take most of the time.
    (kernels := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/kernels").symlink_to(kernels)
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(files, "SETTLE_NS", 20_000_000)
    world = ChainWorld(tmp_path) if target == "chain" else World(target, tmp_path)
    steps = [name for name in dir(world) if name.startswith("step_")] + ["step_kill"] * 3
    for _ in range(-(-STEPS // (len(WORLDS) + 1))):
        print(step := world.random.choice(steps))
        getattr(world, step)()
    world.step_build()
    assert not any(result.built for result in world.build())


def test_a_bundle_with_its_manifest_is_whole_wherever_a_rebuild_is_killed(tmp_path):
    world = World("llm2vec", tmp_path)
    world.step_build()
    old = world.published
    shutil.copytree(world.output, tmp_path / "old")
    world.step_edit_the_adapter()
    new = world.clean_build()
    for step in count():
        shutil.rmtree(world.output)
        shutil.copytree(tmp_path / "old", world.output)
        killed = killed_at(step, world.build)
        left = contents(world.output)
        assert left in (old, new) or "MANIFEST.json" not in left, step
        if not killed:
            break
    assert left == new != old
