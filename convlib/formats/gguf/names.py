"""How GGUF files are named: the model, its type, and which split of how many."""

import re

SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)
ANY_SPLIT = f"-{'[0-9]' * 5}-of-{'[0-9]' * 5}.gguf"
"""What follows the stem in the name of a split, as a glob."""
# Such as -BF16, .Q4_K_M, .i1-IQ3_XXS or -UD-Q4_K_XL. Some publishers put more words after it.
TYPE_LABEL = re.compile(
    r"(?:^|[-._])(?:(?:UD|i1)-)?(?:B?FP?16|FP?32|MXFP4(?:_MOE)?|[IT]?Q[1-8]_(?:[01]|K|NL|X{0,2}[SML])(?:_X{0,2}[SML])?)"
    r"(?=[-.]|$)",
    re.IGNORECASE,
)
PHI3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
"""With this in its `general.name`, llama.cpp strips the white space after a model's special tokens."""


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")


def split_name(stem: str, number: int, count: int, suffix: str = ".gguf") -> str:
    """Names count splits from 1, and the key `split.no` from 0."""
    return f"{stem}-{number:05d}-of-{count:05d}{suffix}"


def stem_of(name: str) -> str:
    """`X-BF16` for `X-BF16.gguf`, and for each of its splits."""
    if match := SPLIT.fullmatch(name):
        return match["stem"]
    return name[: -len(".gguf")] if is_gguf(name) else name


def model_name(name: str) -> str:
    """`X` for `X-BF16.gguf`, and for each of its splits."""
    return TYPE_LABEL.sub("", stem_of(name)).strip("-._") or "model"
