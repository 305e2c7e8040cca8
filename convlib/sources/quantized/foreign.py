"""Recognising the packed formats that convlib does not decode, well enough to name them and count their weights."""

from collections.abc import Iterator

from convlib.sources.quantized.declared import Declared
from convlib.sources.quantized.schemes import PackedWeight, Scheme, Tensors
from convlib.tensor.base import Tensor

METHOD_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "modelopt": "ModelOpt", "bitnet": "BitNet", "hqq": "HQQ", "aqlm": "AQLM"}
# The tensor that holds a module's codes, and the format that gives it that name.
TELLTALES = {
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "weight._data": "quanto",
    "weight._data._data": "quanto",
    "_weight_qdata": "torchao",
}
BESIDE_CODES = (
    *("qzeros", "scales", "g_idx", "SCB", "weight_format", "scale"),
    *("weight_scale", "weight_scale_2", "weight_scale_inv", "weight_global_scale", "weight_zero_point"),
    *("weight_shape", "weight_g_idx", "input_scale", "input_global_scale", "input_zero_point"),
    *("weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"),
    *("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"),
)
INTEGERS = ("U8", "I8", "I16", "U16", "I32")
ENDINGS = tuple(f".{ending}" for ending in (*TELLTALES, "qweight", "weight_packed", "weight"))


def method_name(method: str) -> str:
    return METHOD_NAMES.get(method, method)


def foreign_weights(tensors: Tensors, stated: Declared) -> Iterator[PackedWeight]:
    for name, codes in tensors.items():
        # bitsandbytes can store its codes under a float type.
        if (codes.dtype not in INTEGERS and f"{name}.absmax" not in tensors) or not name.endswith(ENDINGS):
            continue
        ending = next(ending for ending in ENDINGS if name.endswith(ending))[1:]
        prefix = name.removesuffix(ending)
        beside = {part: tensors[prefix + part] for part in BESIDE_CODES if prefix + part in tensors}
        if codes.size and len(codes.shape) > (0 if beside else 1):
            scheme, count = _scheme(ending, codes, beside, stated)
            rows = codes.shape[0] if ending != "qweight" and "weight.absmax" not in beside else _rows(beside)
            shape = (rows, count // rows) if rows else (count,)
            yield PackedWeight(f"{prefix}weight", scheme, shape, (name, *(prefix + part for part in beside)))


def _rows(beside: Tensors) -> int | None:
    return beside["scales"].shape[-1] if "scales" in beside and beside["scales"].shape else None


def _scheme(ending: str, codes: Tensor, beside: Tensors, stated: Declared) -> tuple[Scheme, int]:
    """The scheme, and how many weights the codes stand for."""
    format, mode, bits = _kind(ending, codes, beside, stated)
    count = codes.nbytes * 8 // bits if bits else codes.size
    scales = next((beside[part] for part in ("scales", "weight.absmax", "weight_scale") if part in beside), None)
    grouped = bits and scales and scales.size > 1 and (scales.shape[-1] > 1 or "weight.absmax" in beside)
    return Scheme(format, mode, bits, count // scales.size if grouped and scales else None), count


def _kind(ending: str, codes: Tensor, beside: Tensors, stated: Declared) -> tuple[str, str, int | None]:
    if ending == "qweight" and (rows := _rows(beside)):
        # AWQ packs along the outputs. GPTQ packs along the inputs, but its zero points along the outputs.
        format = "GPTQ" if codes.shape[-1:] == (rows,) else "AWQ"
        along_outputs = codes if format == "AWQ" else beside.get("qzeros")
        bits = along_outputs.shape[-1] * 32 // rows if along_outputs and along_outputs.shape else None
        return format, format.lower(), bits or None
    if "weight.absmax" in beside:
        return "bitsandbytes", "fp4" if "weight.quant_state.bitsandbytes__fp4" in beside else "nf4", 4
    if "SCB" in beside:
        return "bitsandbytes", "int8", 8
    if "weight_scale_2" in beside:
        return "ModelOpt", "nvfp4", 4
    if ending == "weight_packed":
        if codes.dtype == "U8":
            return "compressed-tensors", "nvfp4" if "weight_global_scale" in beside else "mxfp4", 4
        return "compressed-tensors", "int", _compressed_bits(stated)
    format = TELLTALES.get(ending) or (method_name(stated.method) if stated.method else "unknown")
    if format == "BitNet":
        return format, "ternary", 2
    # The FP8 method's only integers are pairs of 4-bit codes.
    if stated.method == "fp8":
        return "FP4 beside FP8", "e2m1", 4
    return (format, "int8", 8) if codes.dtype == "I8" else (format, "packed", None)


def _compressed_bits(stated: Declared) -> int | None:
    groups = stated.settings.get("config_groups")
    match list(groups.values()) if isinstance(groups, dict) else None:
        case [{"weights": {"num_bits": int(bits)}}] if bits > 0:
            return bits
    return None
