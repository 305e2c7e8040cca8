"""Checkpoints that are already quantized, seen as models of plain floats."""

from collections import Counter
from dataclasses import replace

from convlib.errors import ConvlibError, some
from convlib.model import Model
from convlib.sources.quantized.declared import SIDE_FILES, undeclared
from convlib.sources.quantized.packing import Packing, recognise
from convlib.sources.quantized.schemes import MLX


def unpack(model: Model) -> Model:
    """The model with each packed weight as a tensor that decodes on demand. A plain model is returned as it is."""
    packing = recognise(model)
    if packing.unreadable:
        raise ConvlibError(
            f"{model.origin.name} is quantized as {some(packing.unreadable)}, which convlib does not decode. "
            "Convert the original weights instead."
        )
    if packing.problems:
        raise ConvlibError(packing.problems[0])
    if not packing.weights:
        return model
    from convlib.sources.quantized.decoding import decoded_tensors

    from_mlx = any(weight.scheme.format == MLX for weight in packing.weights)
    return replace(
        model,
        config=undeclared(model.config),
        tensors=decoded_tensors(model.tensors, packing),
        files={path: file for path, file in model.files.items() if path not in SIDE_FILES},
        metadata={**model.metadata, "format": "mlx"} if from_mlx else model.metadata,
        notes=(*model.notes, *_notes(model, packing)),
        packed=model,
    )


def _notes(model: Model, packing: Packing) -> list[str]:
    counts = Counter(weight.scheme for weight in packing.weights)
    schemes = "; ".join(f"{count:,} in {scheme}" for scheme, count in counts.most_common())
    notes = [
        f"{model.origin.name} has weights that are already quantized ({schemes}), so precision was already lost. "
        "Codes are kept where the output has the same encoding, and decoded elsewhere."
    ]
    if packing.activation_scales:
        notes.append(f"Left out, since only FP8 activations use them: {some(packing.activation_scales, 2)}.")
    return notes
