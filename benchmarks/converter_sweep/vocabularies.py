"""A small tokenizer of each kind that the converter reads."""

import re
import string
from pathlib import Path

from tokenizers import decoders
from transformers import BertTokenizer

from benchmarks.converter_sweep.upstream import SPLITTING
from tests.support.vocabularies import edit_json, save_byte_level, save_sentencepiece

# Tokens that some family's converter looks up by name.
MARKERS = (
    "<|user|> <|observation|> [gMASK] <|assistant|> <|startoftext|> <unk> [IMG_BREAK] <image> </image> <slice> </slice>"
)
SENTENCEPIECE_TYPES = re.compile(
    r".*gemma.*|ernie4_5.*|bitnet|deci|jamba|minicpm3?|nemotron|orion|paddleocr_vl|PanguEmbedded|phimoe|zaya"
)


def save_vocabulary(folder: Path, model_type: str) -> int:
    """It returns the id of the token that ends a text."""
    if model_type in ("t5", "mt5", "umt5", "xlm-roberta"):
        return _unigram(folder)
    if model_type in ("bert", "camembert", "distilbert", "nomic_bert"):
        return _wordpiece(folder)
    if SENTENCEPIECE_TYPES.fullmatch(model_type):
        return _sentencepiece(folder)
    return _byte_level(folder)


def _byte_level(folder: Path) -> int:
    tokenizer = save_byte_level(folder, SPLITTING, template="<|im_start|> $A")
    tokenizer.add_special_tokens(MARKERS.split())
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", add_bos_token=True)
    return tokenizer.token_to_id("<|im_end|>")


def _sentencepiece(folder: Path) -> int:
    tokenizer = save_sentencepiece(folder, markers=())
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.token_to_id("</s>")


def _unigram(folder: Path) -> int:
    tokenizer = save_sentencepiece(folder, markers=(), model_type="unigram")
    (folder / "tokenizer.json").unlink()
    for name in ("spiece.model", "sentencepiece.bpe.model"):
        (folder / name).write_bytes((folder / "tokenizer.model").read_bytes())
    return tokenizer.token_to_id("</s>")


def _wordpiece(folder: Path) -> int:
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    BertTokenizer(vocab={token: id for id, token in enumerate(tokens)}).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(tokens))
    return tokens.index("[SEP]")
