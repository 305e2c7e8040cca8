"""Which of a source's side files go with its converted weights."""

from convlib.artifact import Artifact, copied
from convlib.model import Model

# These describe the source's own weights, and would be wrong beside the new ones.
ABOUT_THE_SOURCE = (
    "conversion.json",
    "quantization.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "adapter_config.json",
    "MANIFEST.json",
    "SHA256SUMS",
)


def side_files(model: Model, *written: str) -> list[Artifact]:
    """Tokenizer, templates, processor settings, code and licences, but for the paths that the target writes itself."""
    return copied({path: file for path, file in model.files.items() if path not in (*ABOUT_THE_SOURCE, *written)})
