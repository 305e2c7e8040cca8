"""Moving MXFP4 codes out of ggml's blocks. No value changes."""

from typing import Any

from convlib.kernels.jit import step


@step
def unpack(blocks: Any, codes: Any) -> None:
    """After its scale, a block pairs codes that are 16 apart. Other formats pair neighbours."""
    for block in range(len(blocks)):
        for index in range(8):
            even, odd = blocks[block, 1 + 2 * index], blocks[block, 2 + 2 * index]
            codes[block, index] = even & 15 | odd << 4
            codes[block, 8 + index] = even >> 4 | odd & 240
