"""What llama.cpp calls the parts of a model, and what it assumes where GGUF has no key.

Writing a GGUF and reading one back both go by these.
"""

import math

import msgspec
import numpy as np

from convlib.cache import remembered
from convlib.model.layout import Widths

TOKEN_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
"""transformers' names, and GGUF's in its own spelling."""
KNOWN_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "</s>"),
)
"""llama.cpp stops at these by their text alone."""
SPARE_STOP_KEYS = ("eom_token_id", "eot_token_id", "fim_pad_token_id")
"""llama.cpp stops at these too, and uses them for nothing else."""
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
"""If a model's name holds `phi3`, its other special tokens swallow the white space after them."""
POOLING_MODES = {"mean": (1, "mean_tokens"), "cls": (2, "cls_token"), "lasttoken": (3, "lasttoken")}
"""Each mode's number in GGUF, and the flag that older versions of sentence-transformers set for it."""
GEMMA_PERIOD = 6
"""Every so many layers of Gemma 3, the last has full attention."""
GEMMA_27B_LAYERS = 62


def tensor_names(architecture: str, names: list[str]) -> dict[str, str]:
    """gguf-py's name for each of transformers' names, which must be outside the layers or in layer 0.

    Importing gguf-py takes longer than planning, hence the cache.
    """

    def look_up() -> bytes:
        import gguf

        (known,) = (known for known, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        table = gguf.TensorNameMap(known, 1)
        return msgspec.json.encode({name: table.get_name(name, (".weight", ".bias")) for name in names})

    return msgspec.json.decode(remembered("gguf-names", (architecture, names), look_up), type=dict[str, str])


def gemma_query_scalar(widths: Widths, layers: int) -> int:
    """GGUF has no key for Gemma 3's `query_pre_attn_scalar`, so llama.cpp guesses this."""
    return widths.hidden // widths.heads if layers == GEMMA_27B_LAYERS else widths.head_dim


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by. llama.cpp always does, and then by `rope.scaling.attn_factor`."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def llama3_divisors(theta: float, head_dim: int, factor: float, original: int, low: float, high: float) -> np.ndarray:
    """`rope_freqs.weight`: a divisor for each frequency. The steps are PyTorch's, in F32, to round alike."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    with np.errstate(all="ignore"):
        frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
        wavelengths = 1 / frequencies * (2 * math.pi)
        blend = (1 / wavelengths * original - low) / (high - low)
        between = 1 / ((1 - blend) / factor + blend)
    divisors = np.select([wavelengths < original / high, wavelengths > original / low], [1, factor], between)
    return divisors.astype(np.float32)
