import pytest

from convlib.runtime import arrays


@pytest.fixture(autouse=True, params=["copied", "in place"])
def both_ways_into_mlx(request, monkeypatch):
    """The tests' tensors are small, so they would never take the way of large ones."""
    if request.param == "in place":
        monkeypatch.setattr(arrays, "COPY_BYTES", 0)
