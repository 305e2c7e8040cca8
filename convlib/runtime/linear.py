"""Linear: one layer's matrix product, from plain weights, converted ones, or ones quantized as they are read."""

from typing import Self

import mlx.core as mx

from convlib.errors import ConvlibError
from convlib.runtime.store import WeightStore
from convlib.tensor.dtypes import FLOATS
from convlib.tensor.mlx_encoding import MlxEncoding, mlx_encoding


class Linear:
    """`bias` is the layer's own. `qbiases` are the offsets of affine quantization, stored as `.biases`."""

    def __init__(
        self,
        weight: mx.array,
        bias: mx.array | None = None,
        scales: mx.array | None = None,
        qbiases: mx.array | None = None,
        bits: int = 8,
        group_size: int = 64,
        mode: str = "affine",
    ) -> None:
        self.weight, self.bias, self.scales, self.qbiases = weight, bias, scales, qbiases
        self.bits, self.group_size, self.mode = bits, group_size, mode

    @classmethod
    def load(
        cls,
        store: WeightStore,
        prefix: str,
        *,
        bits: int | None = None,
        group_size: int = 64,
        grouped_heads: tuple[int, int] | None = None,
    ) -> Self:
        """A module that is stored quantized is taken as it is. `bits` quantizes any other that is not F32.

        `grouped_heads` is the number and size of the heads of a fused QKV whose rows are in [head, qkv, dim] order.
        They are put in [qkv, head, dim] order, in which a quantized QKV is stored already.
        """
        key = f"{prefix}.weight"
        weight = store.tensor(key)
        bias = store.get(f"{prefix}.bias") if f"{prefix}.bias" in store else None
        if f"{prefix}.scales" in store:
            encoding = _stored_encoding(store, prefix)
            parts = [store.get(f"{prefix}.{name}") for name in encoding.part_names]
            return cls._packed(parts, bias, encoding)
        if store.headers[key]["dtype"] not in FLOATS:
            kind = store.headers[key]["dtype"]
            raise ConvlibError(f"{key} is {kind} with no {prefix}.scales. Convert the model to MLX's format first.")
        if grouped_heads is not None:
            heads, size = grouped_heads = (grouped_heads[0], grouped_heads[1])
            if weight.shape[0] != 3 * heads * size:
                raise ConvlibError(f"{key} has {weight.shape[0]} rows, not 3 x {heads} x {size}. Check grouped_heads.")
            bias = None if bias is None else _regrouped(bias, heads, size)
        if bits is None or weight.dtype == "F32":
            plain = store.get(key)
            return cls(_regrouped(plain, *grouped_heads) if grouped_heads else plain, bias)
        encoding = mlx_encoding("affine", bits, group_size)
        if weight.shape[-1] % group_size:
            raise ConvlibError(f"{key} has rows of {weight.shape[-1]}, which groups of {group_size} do not divide.")
        return cls._packed(store.quantized(key, encoding, grouped_heads), bias, encoding)

    @classmethod
    def _packed(cls, parts: list[mx.array], bias: mx.array | None, encoding: MlxEncoding) -> Self:
        qbiases = parts[2] if len(parts) > 2 else None
        return cls(parts[0], bias, parts[1], qbiases, encoding.bits, encoding.group_size, encoding.mode)

    @property
    def dtype(self) -> mx.Dtype:
        """The type of the output. The floating-point modes store none, so theirs is the bias's, or MLX's default."""
        if self.scales is None:
            return self.weight.dtype
        if self.mode == "affine":
            return self.scales.dtype
        return mx.bfloat16 if self.bias is None else self.bias.dtype

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.weight, self.bias, self.scales, self.qbiases) if array is not None)

    def __call__(self, x: mx.array) -> mx.array:
        """The product plus the bias, rounded once, as in PyTorch."""
        x = x.astype(self.dtype)
        if self.bias is None:
            return x @ self.weight.T if self.scales is None else self._packed_product(x)
        if self.scales is None:
            return mx.addmm(self.bias, x, self.weight.T).astype(self.dtype)
        return (self._packed_product(x.astype(mx.float32)) + self.bias).astype(self.dtype)

    def _packed_product(self, x: mx.array) -> mx.array:
        settings = {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}
        return mx.quantized_matmul(x, self.weight, self.scales, self.qbiases, transpose=True, **settings)  # type: ignore[arg-type]


def _regrouped(array: mx.array, heads: int, size: int) -> mx.array:
    result = array.reshape(heads, 3, size, -1).swapaxes(0, 1).reshape(array.shape)
    mx.eval(result)
    return result


def _stored_encoding(store: WeightStore, prefix: str) -> MlxEncoding:
    """The module's own entry, else the top level's. As in MLX, an entry without a mode is affine."""
    settings = store.quantization if isinstance(store.quantization, dict) else {}
    entry = settings[prefix] if isinstance(settings.get(prefix), dict) else settings
    if not entry.keys() & {"bits", "group_size", "mode"}:
        raise ConvlibError(
            f"{prefix} is quantized, but neither quantization.json nor config.json in {store.files[0].parent} "
            "gives its bits and group_size. Copy that file beside the weights."
        )
    encoding = mlx_encoding(entry.get("mode"), entry.get("bits"), entry.get("group_size"))
    codes, scales = (store.tensor(f"{prefix}.{name}").shape[-1] for name in ("weight", "scales"))
    if codes * 32 != scales * encoding.group_size * encoding.bits:
        said = f"{encoding.bits} bits in groups of {encoding.group_size}"
        raise ConvlibError(f"{prefix} is not stored as {said}. Use the settings file that came with the weights.")
    return encoding
