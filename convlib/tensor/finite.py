"""Refusing NaN and infinity in the floats that are written as they are. The encoders check their own."""

import re

import numpy as np

from convlib.errors import BadValues
from convlib.tensor.base import Tensor

# The bits of infinity. Those of every NaN are greater.
INFINITY_BITS = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80_0000, "F64": 0x7FF0_0000_0000_0000}
# Attention masks, and limits that say "do not clip".
MEANT_TO_BE_INFINITE = re.compile(r"mask(ed_bias)?$|\.attn\.bias$|[._](min|max)(_val)?$")


def check_finite(name: str, tensor: Tensor, data: memoryview) -> None:
    """`data` holds one tile of the tensor."""
    infinity = INFINITY_BITS.get(tensor.dtype)
    if infinity is None or not data:
        return
    width = tensor.nbytes // tensor.size
    sign = 1 << (8 * width - 1)
    # As integers, two passes that allocate nothing find the largest size of each sign.
    positive = int(np.frombuffer(data, f"i{width}").max())
    negative = int(np.frombuffer(data, f"u{width}").max()) - sign
    if max(positive, negative) < infinity:
        return
    names = [name, *(leaf.name for leaf in tensor.leaves)]
    if not any(map(MEANT_TO_BE_INFINITE.search, names)):
        raise BadValues("holds NaN or infinity. Use a checkpoint from before the training diverged, or fetch it again")
