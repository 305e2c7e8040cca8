import mlx.core as mx
import pytest

from tests.support.models import make_llama


@pytest.fixture(autouse=True)
def on_cpu():
    """The promised bytes are those of MLX on the CPU, which rounds ties differently from Metal."""
    with mx.stream(mx.cpu):
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Eight layers are the fewest with which the presets' three ranges of layers differ."""
    folder = tmp_path_factory.mktemp("sources") / "llama"
    make_llama(folder, shards=2, num_hidden_layers=8)
    return folder
