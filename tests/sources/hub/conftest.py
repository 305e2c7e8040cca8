from types import SimpleNamespace

import pytest
from huggingface_hub import file_download
from huggingface_hub.utils import _http

from convlib.cache import cache_folder
from convlib.sources.hub import download, spool, transport
from convlib.tasks import convert
from tests.support.builds import contents
from tests.support.hub import StandInHub
from tests.support.models import make_llama

KEYS = {"target": "safetensors", "dtype": "float32", "shard_size": "450K"}


class Published(StandInHub):
    """The stand-in, serving a Llama of four shards."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.source, self.output = folder, folder / "source", folder / "output"
        self.cache = folder / "home" / "hub"
        self.weights = make_llama(self.source, shards=4, num_hidden_layers=4)
        self.commit = self.publish(self.source)
        self.weight_bytes = sum(weight.nbytes for weight in self.weights.values())
        self.header_bytes = sum(path.stat().st_size for path in self.source.glob("*.safetensors")) - self.weight_bytes
        self.arguments = [self.name, "--to", "safetensors", "--dtype", "float32", "--shard-size", "450K"]
        self.arguments += ["-o", self.output]

    def build(self, source=None, **keys):
        return convert(source or self.name, **{"output": self.output, **KEYS, **keys})[0]

    def matches(self, source=None):
        """Whether the output is the local build, but for conversion.json, which names its source."""
        local = self.build(source or self.source, output=self.folder / "local")
        return contents(self.output) | {"conversion.json": 0} == contents(local.output) | {"conversion.json": 0}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Published(tmp_path)
    for name, value in hub.environment(tmp_path / "home").items():
        monkeypatch.setenv(name, value)
    # An empty cache, but for what is slow to make and has nothing to do with the Hub.
    (tmp_path / "cache").mkdir()
    for kind in ("kernels", "traces"):
        (cache_folder() / kind).mkdir(parents=True, exist_ok=True)
        (tmp_path / "cache" / kind).symlink_to(cache_folder() / kind)
    monkeypatch.setenv("CONVLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    for module in (download, transport, file_download, _http):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(transport, "_locations", {})
    # A download sets these, for good.
    for name in download.XET_BUFFERS:
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    # Small blocks give tiny tensors several each.
    for module in (transport, spool):
        monkeypatch.setattr(module, "BLOCK", 20_000)
    yield hub
    hub.close()


@pytest.fixture(params=[False, True], ids=["download", "stream"])
def stream(request):
    return request.param
