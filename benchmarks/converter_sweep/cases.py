"""The model classes that both transformers and the converter know."""

import ast
from pathlib import Path

from transformers.models.auto import modeling_auto

from benchmarks.converter_sweep.tweaks import RELATIVES
from convlib.tasks.targets.gguf.architectures import ARCHITECTURES

# In order of preference, where a model type has several classes.
HEADS = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
SECOND_CLASSES = ("T5EncoderModel", "XLMRobertaForSequenceClassification")


def cases(converter: Path) -> list[str]:
    """One class for each model type, and a few that the converter treats apart.

    Of the types that convlib writes by itself, only Gemma 3 has a part that is traced: its projector.
    """
    known = _converted_classes(converter)
    chosen: dict[str, str] = {}
    for classes in HEADS:
        for model_type, name in classes.items():
            if name in known:
                chosen.setdefault(model_type, name)
    untraced = {name for model_type, name in chosen.items() if model_type in ARCHITECTURES and model_type != "gemma3"}
    return sorted({*chosen.values(), *SECOND_CLASSES, *RELATIVES} - untraced)


def _converted_classes(converter: Path) -> set[str]:
    names: set[str] = set()
    for statement in ast.parse((converter / "conversion" / "__init__.py").read_text()).body:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.value, ast.Dict):
            names.update(ast.literal_eval(statement.value))
    return names
