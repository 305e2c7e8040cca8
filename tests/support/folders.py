"""Toy folders, and what becomes of them."""

import json

import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.models import BF16, differing, load_weights, random_weights, save_checkpoint

SHAPES = {"a.weight": (3, 5), "b.scale": (), "c.empty": (0, 4), "d.weight": (7,), "e.weight": (2, 3, 4), "f": (1,)}
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00003.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2104556\n"


def make(folder, dtype=BF16, seed=0, config=None, **layout):
    weights = random_weights(SHAPES, dtype, seed)
    return save_checkpoint(folder, weights, {"model_type": "toy", **(config or {})}, **layout)


def put(folder, files):
    """Write text, bytes or JSON by path. A list of paths gets an empty object each."""
    for path, content in (files if isinstance(files, dict) else dict.fromkeys(files, "{}")).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def published(folder):
    """The files of an output, but for those that every one has."""
    paths = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    own = {"config.json", "conversion.json", "model.safetensors", INDEX}
    return {path for path in paths - own if not path.startswith(".convlib/")}


def assert_converts_like(source, original, tmp_path, **keys):
    (result,) = convert(source, "safetensors", output=tmp_path / "out", **keys)
    assert load_weights(result.output).keys() == SHAPES.keys()
    assert not differing(load_weights(result.output), load_weights(original))
    return result


def assert_refused(source, message, tmp_path, **keys):
    with pytest.raises(ConvlibError, match=message) as caught:
        convert(source, "safetensors", output=tmp_path / "refused", **keys)
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "refused").exists()
    return str(caught.value)
