"""make for model weights. `convlib.tasks.convert` builds models; `WeightStore` and `Linear` run them."""

from importlib import import_module
from typing import Any

from convlib.errors import ConvlibError

__version__ = "0.2.0"
__all__ = ["ConvlibError", "Linear", "WeightStore", "load_mlx_dflash"]

_RUNTIME = {"WeightStore": "store", "Linear": "linear", "load_mlx_dflash": "dflash"}


def __getattr__(name: str) -> Any:
    # The runtime imports MLX, which a build with nothing to do must not pay for.
    if name not in _RUNTIME:
        raise AttributeError(f"module 'convlib' has no attribute {name!r}")
    return getattr(import_module(f"convlib.runtime.{_RUNTIME[name]}"), name)
