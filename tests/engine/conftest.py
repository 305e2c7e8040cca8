import shutil

import pytest

from convlib import files
from convlib.tasks import convert
from tests.support.builds import contents
from tests.support.models import llama_config, make_llama, save_checkpoint


class Project:
    """A two-shard Llama, cast to four or five float32 shards."""

    def __init__(self, folder):
        self.folder, self.source, self.output = folder, folder / "source", folder / "output"
        self.weights = make_llama(self.source, shards=2)
        self.keys = {"target": "safetensors", "dtype": "float32", "shard_size": "450K"}

    def build(self, **keys):
        return convert(self.source, **{"output": self.output, **self.keys, **keys})[0]

    def clean_build(self, **keys):
        shutil.rmtree(self.folder / "clean", ignore_errors=True)
        return contents(self.build(**keys, output=self.folder / "clean").output)

    def edit(self, *names, shards=2):
        for name in names:
            self.weights[name] = -self.weights[name]
        for old in self.source.glob("model*"):
            old.unlink()
        save_checkpoint(self.source, self.weights, llama_config(torch_dtype="bfloat16"), shards)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough to be remembered by their stamps."""
    monkeypatch.setattr(files, "SETTLE_NS", -1)
