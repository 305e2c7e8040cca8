"""Keys as people type them, and recipes as editors save them."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st
from msgspec.structs import replace

from convlib import ConvlibError
from convlib.tasks.keys import Settings, declared, read_keys, written_keys
from convlib.tasks.plugins import find_target, installed
from convlib.tasks.recipes import Recipe, given, read_recipes
from convlib.tasks.selection import Catalogue
from tests.support.builds import ROOT

BASE = Path("/models")
CLEAN = '[one]\nsource = "my modèle"\ntarget = "mlx"\nbits = [4, 8]\n'


def variants(**keys):
    return Recipe("one", given({"source": "/source", **keys}, BASE), BASE).variants()


def described(found):
    return [(each.name, replace(each.settings, target=each.target_name), each.options, each.folder) for each in found]


@pytest.mark.parametrize(
    ("clean", "forms"),
    [
        ({"bits": [4]}, [{"bits": 4}, {"bits": "4"}, {"bits": "[4]"}]),
        ({"bits": [4, 8]}, [{"bits": "4,8"}, {"bits": "[4, 8]"}, {"bits": ["4", "8"]}]),
        (
            {"shard_size": 2 << 30},
            [{"shard_size": text} for text in ("2G", "2GB", "2 GiB", "2g")] + [{"shard-size": "2G"}],
        ),
        ({"target": "gguf", "quant": ["Q4_K_M"]}, [{"target": "GGUF", "quant": "q4_k_m"}]),
        ({"output": Path.home() / "a b"}, [{"output": "~/a b"}]),
        ({"wait": True}, [{"wait": "true"}, {"wait": "True"}, {"wait": "1"}]),
        ({"adapters": ["/a", "/b"]}, [{"adapters": "/a,/b"}, {"adapters": '["/a", "/b"]'}]),
        ({"bits": 4, "rules": ["a=8", "b=keep"]}, [{"bits": 4, "rules": "a=8; b=keep"}]),
    ],
)
def test_each_way_to_type_a_value_means_the_same(clean, forms):
    for form in forms:
        assert described(variants(**form)) == described(variants(**clean))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bitz": 4}, "Did you mean 'bits'"),
        ({"target": "ggfu"}, "Did you mean 'gguf'"),
        ({"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"bits": "four"}, "bits cannot be 'four'"),
        ({"bits": True}, "bits cannot be True"),
        ({"memory": "lots"}, "a size such as"),
        ({"shard_size": 0}, "a size such as"),
        ({"jobs": 0}, "jobs cannot be 0"),
        ({"source": None}, "`source` is missing"),
        ({"source": "a/b@one", "revision": "two"}, "disagree"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(ConvlibError, match=message):
        variants(**keys)


@pytest.mark.parametrize("saved", [CLEAN.replace("\n", "\r\n"), "\ufeff" + CLEAN, CLEAN.rstrip()])
def test_a_recipe_with_crlf_or_a_bom_reads_as_the_clean_one(tmp_path, saved):
    (path := tmp_path / "recipes.toml").write_bytes(saved.encode())
    found = read_recipes(path)["one"].variants()
    assert [(each.name, each.settings.source.path, each.folder) for each in found] == [
        (f"one-{bits}bit", tmp_path / "my modèle", tmp_path / f"out/one-{bits}bit") for bits in (4, 8)
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"bits = 4\n", "outside any recipe"),
        (b"[one\n", "not valid TOML"),
        (b'["a:b"]\n', "may hold only"),
        (b'[qwen2.5]\nsource = "x"\n', "needs quotes"),
        (b"#" * (2 << 20), "1 MiB"),
    ],
    ids=range(6),
)
def test_a_bad_recipe_file_is_named(tmp_path, saved, message):
    (path := tmp_path / "recipes.toml").write_bytes(saved)
    with pytest.raises(ConvlibError, match=message):
        read_recipes(path)


def test_another_source_drops_the_recipes_revision():
    recipes = read_recipes(ROOT / "recipes.toml")
    assert Catalogue(recipes, {}).select("meta-encoder-8bit")[0].settings.source.revision
    moved = Catalogue(recipes, given({"source": "someone/else"}, BASE)).select("meta-encoder-8bit")[0]
    assert moved.settings.source.revision is None


def test_the_shipped_recipes_are_valid_and_cover_every_target():
    catalogue = Catalogue(read_recipes(ROOT / "recipes.toml"), {})
    assert {variant.target_name for variant in catalogue.select("*")} == set(installed())
    assert [variant.name for variant in catalogue.select("smollm-gguf-q8_0")] == ["smollm-gguf-q8_0"]


def test_written_keys_read_back_the_same():
    options = variants(bits=4, rules=[{"pattern": "lm_head", "bits": 8}], imatrix="x.gguf", shard_size="1G")[0].options
    assert read_keys(type(options), given(written_keys(options, str), BASE)) == options


WORDS = st.sampled_from(["4", "8,4", "Q8_0", "a=4", "a=keep", "[", "[]", '["a"', "2G", "1e999G", "~x", "0-3", "true"])
SCALARS = st.one_of(WORDS, st.text(max_size=8), st.integers(), st.floats(), st.booleans(), st.dates())
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["pattern", "bits"]), inner)
)


@settings(max_examples=600)
@for_all(st.data(), st.sampled_from(sorted(installed())))
def test_any_values_give_variants_or_one_line(data, target):
    names = [*declared(Settings), *declared(find_target(target, BASE)[1].options)]
    keys = data.draw(st.dictionaries(st.sampled_from(names), VALUES, min_size=1, max_size=2))
    try:
        assert variants(**{"target": target, **keys})
    except ConvlibError as error:
        assert str(error)


@settings(max_examples=300)
@for_all(st.integers(0, len(CLEAN)), st.integers(0, 6), st.binary(max_size=4))
def test_a_mangled_recipe_file_reads_or_gives_one_line(tmp_path_factory, at, length, inserted):
    path = tmp_path_factory.getbasetemp() / "recipes.toml"
    path.write_bytes(CLEAN.encode()[:at] + inserted + CLEAN.encode()[at + length :])
    with contextlib.suppress(ConvlibError):
        assert all(recipe.variants() for recipe in read_recipes(path).values())
