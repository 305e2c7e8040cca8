"""Keeping the converter from the network, and from any code that comes with a model.

The folder that it is shown holds no code. It asks transformers for some all the same, which could come from the
Hub's cache, so that is refused too.
"""

import os
import sys
from pathlib import Path
from typing import Any

NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")


def isolate(checkout: Path, scratch: Path) -> set[str]:
    """Call it before transformers is imported. The set grows by each of the checkout's data files that is opened."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "TRANSFORMERS_"))]:
        del os.environ[name]
    os.environ.pop("NO_LOCAL_GGUF", None)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(scratch / ".hub"), TOKENIZERS_PARALLELISM="false")
    opened: set[str] = set()
    data_folder = str(checkout / "models")

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in NETWORK_EVENTS:
            raise PermissionError("convlib lets the converter download nothing")
        if event == "open" and str(arguments[0]).startswith(data_folder):
            opened.add(str(arguments[0]))

    sys.addaudithook(watch)
    return opened


def refuse_remote_code() -> None:
    from transformers import AutoConfig, AutoTokenizer, dynamic_module_utils

    def distrusting(load: Any) -> Any:
        return staticmethod(lambda *args, **kwargs: load(*args, **kwargs | {"trust_remote_code": False}))

    def refuse(*_: Any, **__: Any) -> None:
        raise PermissionError("convlib runs no code that comes with a model")

    for loader in (AutoConfig, AutoTokenizer):
        loader.from_pretrained = distrusting(loader.from_pretrained)  # type: ignore[method-assign]
    # Whatever else loads a model's code goes through this.
    dynamic_module_utils.get_cached_module_file = refuse  # type: ignore[assignment]
