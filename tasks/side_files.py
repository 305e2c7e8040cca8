"""Which of a source's side files go with its converted weights."""

from convlib.artifact import Artifact, copied
from convlib.model import Model
from convlib.sources.kinds import CARD, ONLY_READ


def side_files(model: Model, *written: str) -> list[Artifact]:
    """Tokenizer, templates, processor settings, code and licences, but for the paths that the target writes itself."""
    # Macs and exFAT take names that differ only in case for one file.
    left_out = {path.casefold() for path in (*ONLY_READ, *written)}
    if model.adapters:
        # The base model's card describes another model.
        left_out.add(CARD.casefold())
    return copied({path: file for path, file in model.files.items() if path.casefold() not in left_out})
