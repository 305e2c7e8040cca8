"""Finding every packed weight from the tensors' names, shapes and types, and checking the config against them."""

from msgspec import Struct

from convlib.errors import some
from convlib.model import Model
from convlib.sources.quantized.declared import Declared, declared
from convlib.sources.quantized.foreign import foreign_weights, method_name
from convlib.sources.quantized.fp8 import fp8_weights, is_activation_scale
from convlib.sources.quantized.mlx import mlx_weights
from convlib.sources.quantized.mxfp4 import mxfp4_weights
from convlib.sources.quantized.schemes import DECODED_FORMATS, FP8, HUGGING_FACE, MLX, PackedWeight

# The formats in which each declared method stores weights. Any other method may change weights in ways of its own.
METHOD_FORMATS = {
    "mlx": (MLX,),
    "mxfp4": (HUGGING_FACE, MLX),
    "mxfp8": (FP8, MLX),
    "fp8": (FP8,),
    "fbgemm_fp8": (FP8,),
    "modelopt": (FP8, "ModelOpt"),
    "compressed-tensors": (FP8, "compressed-tensors"),
    "awq": ("AWQ",),
    "gptq": ("GPTQ",),
    "bitsandbytes": ("bitsandbytes",),
}
# A tensor with such a name changes some weight's value, so none may be left over.
SCALE_ENDINGS = ("_scale_inv", ".weight_scale", ".scale_weight", ".qscale_weight", ".qzeros")
# These are also names of ordinary parameters, so they count only in a quantized model.
DOUBTFUL_ENDINGS = (".scales", "_proj_scales", "_proj_scale", ".biases")
# Further steps of decoding, which convlib does not take.
EXTRA_STEPS = ("global_scale", "weight_scale_2", "weight_zero_point", "pre_quant_scale", "weight_g_idx")


class Packing(Struct, frozen=True):
    weights: list[PackedWeight]
    activation_scales: list[str]
    problems: list[str]
    """Each is one line that says how the model is broken."""
    unreadable: list[str]
    """The formats, sound or not, that convlib does not decode."""

    @property
    def spent(self) -> set[str]:
        """The tensors that a decoded model no longer has."""
        return {*self.activation_scales, *(part for weight in self.weights for part in weight.parts)}


def recognise(model: Model) -> Packing:
    tensors, stated = model.tensors, declared(model)
    weights = [*mlx_weights(model, stated), *mxfp4_weights(tensors), *fp8_weights(tensors, stated)]
    known = {weight.parts[0] for weight in weights}
    weights += [weight for weight in foreign_weights(tensors, stated) if weight.parts[0] not in known]
    claimed = {part for weight in weights for part in weight.parts}
    has_fp8 = any(weight.scheme.format == FP8 for weight in weights)
    activation_scales = [name for name, tensor in tensors.items() if has_fp8 and is_activation_scale(name, tensor)]
    claimed.update(activation_scales)
    unreadable = _unreadable(model, weights, stated)
    problems = [weight.problem for weight in weights if weight.problem] + _disagreements(weights, stated)
    if not unreadable:
        endings = SCALE_ENDINGS + (DOUBTFUL_ENDINGS if weights else ())
        if stray := [name for name in tensors if name.endswith(endings) and name not in claimed]:
            problems.append(f"No packed weight goes with the scales in {some(stray, 2)}. Download the model again.")
        if both := [weight.name for weight in weights if weight.name in tensors and weight.name not in claimed]:
            problems.append(f"{both[0]} is stored both packed and plain. Remove the file that does not belong.")
    return Packing(weights, activation_scales, problems, unreadable)


def _unreadable(model: Model, weights: list[PackedWeight], stated: Declared) -> list[str]:
    names = [weight.scheme.name for weight in weights if weight.scheme.format not in DECODED_FORMATS]
    for weight in weights:
        if weight.scheme.format in DECODED_FORMATS:
            steps = (step for step in EXTRA_STEPS if f"{weight.module}.{step}" in model.tensors)
            names += [f"{weight.scheme.name} with a {step}" for step in steps]
    if stated.settings.get("transform_config"):
        names.append(f"{stated.method} with a transform_config")
    if stated.method and stated.method not in METHOD_FORMATS:
        method = method_name(stated.method)
        names += [] if any(name.startswith(method) for name in names) else [method]
    return list(dict.fromkeys(names))


def _disagreements(weights: list[PackedWeight], stated: Declared) -> list[str]:
    expected = METHOD_FORMATS.get(str(stated.method))
    # A side file may have been copied along with the tokenizer.
    if not stated.method or not expected or not (weights or stated.file == "config.json"):
        return []
    claim = f"{stated.file} declares {method_name(stated.method)} quantization"
    if not weights:
        return [f"{claim}, but no weight is packed. If they are all plain, remove the declaration."]
    remedy = f"Use the {stated.file} that came with the weights."
    schemes = {weight.scheme: weight.module for weight in reversed(weights)}
    if not any(scheme.format in expected for scheme in schemes):
        return [f"{claim}, but {weights[0].module} is stored as {weights[0].scheme.name}. {remedy}"]
    problems = []
    # GPTQModel's `dynamic` gives some modules settings of their own.
    if stated.method in ("awq", "gptq") and not stated.settings.get("dynamic"):
        for scheme, module in schemes.items():
            for key in ("bits", "group_size"):
                said, found = stated.settings.get(key, -1), getattr(scheme, key)
                if found and said not in (-1, found):
                    problems.append(f"{claim} with {key} {said!r:.20}, but {module} has {found}. {remedy}")
    return problems
