"""Moving MXFP4 codes into ggml's blocks. No value changes."""

from typing import Any

from convlib.kernels.jit import step


@step
def repack(codes: Any, scales: Any, blocks: Any) -> None:
    """Other formats pair neighbours in a byte. ggml puts the scale first, and pairs codes that are 16 apart."""
    for block in range(len(scales)):
        blocks[block, 0] = scales[block]
        for index in range(8):
            early, late = codes[block, index], codes[block, 8 + index]
            blocks[block, 1 + 2 * index] = early & 15 | late << 4
            blocks[block, 2 + 2 * index] = early >> 4 | late & 240
