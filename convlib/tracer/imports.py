"""Importing upstream's model code without the tokenizer, image and network libraries that take nine tenths of the time.

Their stand-ins can be subclassed, called and used in annotations, which is all that importing asks of them.
"""

import resource
import sys
from abc import ABCMeta
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

UNNEEDED = (
    *("transformers", "tokenizers", "sentencepiece", "jinja2", "torch"),
    *("huggingface_hub", "modelscope", "requests", "tqdm"),
    *("PIL", "cv2"),
)


class Inert(ABCMeta):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _stand_in(name)

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __iter__(cls) -> Any:
        return iter(())

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return cls

    # ABCMeta's own method would hide transformers' `AutoTokenizer.register`.
    register = __call__


def _stand_in(name: str) -> Inert:
    return Inert(name, (), {"__init_subclass__": classmethod(lambda _, **__: None)})


class InertModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _stand_in(name)


class InertImporter:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in UNNEEDED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return InertModule(spec.name)

    def exec_module(self, _: ModuleType) -> None:
        pass


def lighten_imports() -> None:
    sys.meta_path.insert(0, InertImporter())
    # Importing mlx-lm raises the limit on open files, which a hard limit refuses. Tracing opens none.
    vars(resource).update(setrlimit=lambda *_: None)
    # Their __init__ imports generation, serving and training.
    for package in ("mlx_lm", "mlx_vlm", "mlx_vlm.trainer"):
        with suppress(ModuleNotFoundError):
            if spec := find_spec(package):
                sys.modules[package] = module_from_spec(spec)
