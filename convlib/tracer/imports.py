"""Importing upstream's model code without the tokenizer, image and network libraries that take nine tenths of the time.

Their stand-ins can be subclassed, named in annotations and called at the top level of a module, which is all that
importing asks of them. Any other use raises, so that no trace rests on an answer that the real library did not give.
"""

import os
import resource
import sys
from abc import ABCMeta
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from inspect import CO_NEWLOCALS
from types import ModuleType
from typing import Any, NoReturn

UNNEEDED = (
    *("transformers", "tokenizers", "sentencepiece", "jinja2", "torch"),
    *("huggingface_hub", "modelscope", "requests", "tqdm"),
    *("PIL", "cv2"),
)


class StandInUsed(BaseException):
    """Not an Exception, since upstream catches those and goes on with a default."""


class StandIn(ABCMeta):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _stand_in(f"{cls.__name__}.{name}")

    def __getitem__(cls, _: Any) -> Any:
        return _while_importing(cls)

    def __call__(cls, *_: Any, **__: Any) -> Any:
        return _while_importing(cls)

    # ABCMeta's own method would hide transformers' `AutoTokenizer.register`.
    register = __call__

    def __bool__(cls) -> NoReturn:
        raise StandInUsed(cls.__name__)

    __iter__ = __len__ = __bool__


def _stand_in(name: str) -> StandIn:
    return StandIn(name, (), {"__init_subclass__": classmethod(lambda _, **__: None)})


def _while_importing(stand_in: StandIn) -> StandIn:
    """Modules get loggers and register processors. What they get back is a stand-in too, and fails if it is used."""
    user = sys._getframe(2)
    in_a_function = user.f_code.co_flags & CO_NEWLOCALS
    if in_a_function:
        raise StandInUsed(stand_in.__name__)
    return stand_in


class StandInModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _stand_in(f"{self.__name__}.{name}")


class StandInImporter:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in UNNEEDED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StandInModule(spec.name)

    def exec_module(self, _: ModuleType) -> None:
        pass


def lighten_imports() -> None:
    sys.meta_path.insert(0, StandInImporter())
    # Importing mlx-lm raises the limit on open files, which a hard limit refuses. Tracing opens none.
    vars(resource).update(setrlimit=lambda *_: None)
    # Their __init__ imports generation, serving and training.
    for package in ("mlx_lm", "mlx_vlm", "mlx_vlm.trainer"):
        with suppress(ModuleNotFoundError):
            if spec := find_spec(package):
                sys.modules[package] = module_from_spec(spec)


def imported_files() -> list[str]:
    """The code of MLX's packages and of the tracer that has run, and the folders where a new model would appear."""
    files: list[str] = []
    for module in list(sys.modules.values()):
        spec = getattr(module, "__spec__", None)
        if spec and spec.has_location and spec.name.startswith(("mlx", "convlib.tracer")):
            files.append(spec.origin)
            if spec.name.endswith(".models"):
                files.append(os.path.dirname(spec.origin))
    return files
