"""How a sentence-transformers model makes one vector of a text. llama.cpp pools and normalizes, and does no more."""

import posixpath
from collections.abc import Collection, Mapping

from msgspec import Struct

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.gguf import Value, u32
from convlib.model.config import Config
from convlib.model.llama_cpp import POOLING_MODES
from convlib.model.tokenizer_json import read_typed

MODULES = "modules.json"
TRANSFORMER = "sentence_bert_config.json"
COMPUTED = ("Transformer", "Pooling", "Normalize")
REMEDY = f"Choose another target, or convert a copy without {MODULES} to get the language model alone."


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def pooling_keys(files: Mapping[str, SourceFile], architecture: str, written: Collection[str] = ()) -> dict[str, Value]:
    """`written` are the folders of the further modules whose weights the file holds."""
    modules = read_typed(files[MODULES], list[_Module]) if MODULES in files else []
    if modules and TRANSFORMER in files and files[TRANSFORMER].read_json().get("do_lower_case"):
        raise ConvlibError(f"{TRANSFORMER} has do_lower_case, which llama.cpp cannot do. {REMEDY}")
    keys = {}
    for module in modules:
        if module.kind not in COMPUTED and not (module.path and module.path in written):
            raise ConvlibError(
                f"{MODULES} lists a {module.kind!r:.40} module, which llama.cpp does not compute. {REMEDY}"
            )
        if module.kind == "Pooling":
            path = posixpath.normpath(f"{module.path}/config.json")
            if path not in files:
                raise ConvlibError(f"{MODULES} lists a pooling, but {path!r:.80} is missing. Download it too.")
            keys[f"{architecture}.pooling_type"] = u32(_pooling_type(files[path].read_json(), path))
    return keys


def _pooling_type(config: Config, path: str) -> int:
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    stated = config.get("pooling_mode") or flags or "mean"
    modes = stated if isinstance(stated, list) else [stated]
    for mode, (number, flag) in POOLING_MODES.items():
        if modes in ([mode], [flag]):
            if config.get("include_prompt") is False and mode != "lasttoken":
                raise ConvlibError(f"{path} leaves the prompt out of the pooling, which llama.cpp cannot do. {REMEDY}")
            return number
    raise ConvlibError(f"{path} pools by {modes!r:.80}, and llama.cpp only by {', '.join(POOLING_MODES)}. {REMEDY}")
