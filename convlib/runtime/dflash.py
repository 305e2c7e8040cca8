"""Loading a converted DFlash drafter, with mlx-vlm's own model class."""

import os
from pathlib import Path
from typing import Any

from convlib.errors import ConvlibError
from convlib.files import LocalFile


def load_mlx_dflash(model_path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """The drafter, loaded strictly, and its config.json. `model.bind(target)` lends it an embedding and a head."""
    folder = Path(model_path).expanduser()
    config = LocalFile.open(folder / "config.json").read_json() if (folder / "config.json").is_file() else {}
    if "dflash_config" not in config:
        raise ConvlibError(f"{folder} has no config.json with a dflash_config. Build it with the dflash target.")
    try:
        from mlx_vlm.utils import load_model
    except ImportError:
        raise ConvlibError("Loading a drafter needs mlx-vlm. Install convlib with its `vlm` extra.") from None
    return load_model(folder), config
