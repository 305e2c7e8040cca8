"""What mlx-lm and mlx-vlm each do on the way from a checkpoint to a quantized model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Predicate = Callable[..., Any]


class Loader(ABC):
    package: str

    def __init__(self) -> None:
        self.utils = import_module(f"{self.package}.utils")

    @abstractmethod
    def find(self, config: Config) -> object:
        """Import the architecture. Raises ValueError if there is none."""

    @abstractmethod
    def load(self, folder: Path) -> Any:
        """The model, strictly loaded."""

    @abstractmethod
    def stated_dtype(self, config: Config) -> object:
        """The type that the converter casts to when it is told none."""

    def skips(self, path: str) -> bool:
        """Whether the converter keeps a module whatever the model says."""
        return False

    def preset(self, name: str, model: Any) -> Predicate:
        return import_module(f"{self.package}.convert").mixed_quant_predicate_builder(name, model)


class MlxLm(Loader):
    package = "mlx_lm"

    def find(self, config: Config) -> object:
        return self.utils._get_classes(config)

    def load(self, folder: Path) -> Any:
        return self.utils.load_model(folder, lazy=True)[0]

    def stated_dtype(self, config: Config) -> object:
        return config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")


class MlxVlm(Loader):
    package = "mlx_vlm"

    def find(self, config: Config) -> object:
        architecture, _ = self.utils.get_model_and_args(config)
        # Models that know their folder map large tables from its files, and then hold them as no parameter.
        if hasattr(architecture.ModelConfig, "model_path"):
            architecture.ModelConfig.model_path = property(lambda _: None, lambda *_: None)
        return architecture

    def load(self, folder: Path) -> Any:
        return self.utils.load_model(folder, lazy=True)

    def stated_dtype(self, config: Config) -> object:
        return config.get("dtype") or config.get("torch_dtype") or (config.get("text_config") or {}).get("dtype")

    def skips(self, path: str) -> bool:
        return self.utils.skip_multimodal_module(path)


LOADERS: dict[str, Callable[[], Loader]] = {"mlx-lm": MlxLm, "mlx-vlm": MlxVlm}
