"""llama.cpp's name for the way that a byte-level tokenizer splits text into words.

It is recognised from the tokenizer's own rules, so added tokens and retrained vocabularies make no difference.
"""

from collections.abc import Sequence

from convlib.errors import ConvlibError
from convlib.model.tokenizer_json import Rule

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_WORDS = (_CONTRACTION, _LEAD + r"\p{L}+")
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SYMBOLS, _SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
BYTE_LEVEL = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _one_pass(*alternatives: str) -> tuple[str]:
    return ("|".join((*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")),)


PATTERNS: dict[str, tuple[str, ...]] = {
    "gpt-2": (BYTE_LEVEL,),
    "smollm": (_DIGIT, BYTE_LEVEL),
    "llama-bpe": _one_pass(*_WORDS, _THREE_DIGITS, _SYMBOLS),
    "qwen2": _one_pass(*_WORDS, _DIGIT, _SYMBOLS),
    "qwen35": _one_pass(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),
    "seed-coder": _one_pass(*_WORDS, r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+"),
    "tekken": _one_pass(*_CASED_WORDS, _DIGIT, _SYMBOLS_AND_SLASHES),
    "gpt-4o": _one_pass(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), _THREE_DIGITS, _SYMBOLS_AND_SLASHES),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT),
}


def splitting_name(rules: Sequence[Rule], ignore_merges: bool) -> str:
    patterns = tuple(pattern for rule in rules for pattern in _patterns(rule))
    name = next((name for name, known in PATTERNS.items() if known == patterns), None)
    if name is None:
        raise ConvlibError(
            f"tokenizer.json splits text by rules that convlib cannot name to llama.cpp, and another name would give "
            f"wrong tokens. It knows {', '.join(PATTERNS)}. Try llama.cpp's convert_hf_to_gguf.py."
        )
    # The name also decides whether a word that is in the vocabulary skips the merges.
    return "dbrx" if name == "llama-bpe" and not ignore_merges else name


def _patterns(rule: Rule) -> list[str | None]:
    """The regular expression that a rule isolates, if any. None stands for a rule that does something else."""
    match rule:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [BYTE_LEVEL] if rule.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            if (rule.get("behavior"), rule.get("invert")) in (("Isolated", False), ("Removed", True)):
                return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    return [None]
