"""How a sentence-transformers model makes one vector of a text."""

from collections.abc import Mapping

from convlib.files import SourceFile
from convlib.formats.gguf import Value, u32
from convlib.model.llama_cpp import POOLING_MODES

POOLING = "1_Pooling/config.json"


def pooling_keys(files: Mapping[str, SourceFile], architecture: str) -> tuple[dict[str, Value], list[str]]:
    """The key, and notes on what llama.cpp will not do."""
    if "modules.json" not in files:
        return {}, []
    notes = []
    if ".Dense" in files["modules.json"].read_text():
        notes.append("The sentence-transformers Dense layers are left out: llama.cpp gives the vectors before them.")
    config = files[POOLING].read_json() if POOLING in files else {}
    flags = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    for mode, (number, flag) in POOLING_MODES.items():
        if config.get("pooling_mode") == mode or flags == [flag]:
            return {f"{architecture}.pooling_type": u32(number)}, notes
    return {}, [*notes, "The sentence-transformers pooling is not recorded. Give llama.cpp its --pooling flag."]
