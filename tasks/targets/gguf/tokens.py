"""A model's tokens, from whichever files hold them, as one of llama.cpp's two kinds of vocabulary."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.gguf import Value, boolean, string, strings
from convlib.model.tokenizer_json import TokenId, TokenizerJson, read_typed
from convlib.model.tokenizer_splitting import splitting_name

Files = Mapping[str, SourceFile]

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# The rules of the classes that can be saved without a tokenizer.json.
CLASS_SPLITTINGS = {"Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "gpt-2"}


@dataclass(frozen=True)
class Tokens:
    """A vocabulary before its added tokens."""

    texts: dict[int, str]
    keys: dict[str, Value]
    """Under `tokenizer.ggml.`."""
    kinds: dict[int, int] = field(default_factory=dict)
    """GGUF's token types, which are SentencePiece's too, for the tokens that are not normal."""
    scores: dict[int, float] | None = None
    """For SentencePiece, which joins the neighbours whose token scores highest."""
    special: dict[str, int] = field(default_factory=dict)
    """The ids of `bos`, `eos` and `unk`, where the vocabulary itself gives them."""


def read_tokens(files: Files, tokenizer: TokenizerJson | None, tokenizer_class: str) -> Tokens:
    """tokenizer.json decides, as in transformers. tokenizer.model adds its scores if it holds the same tokens."""
    if tokenizer is None:
        if "vocab.json" in files and "merges.txt" in files:
            return _from_vocab_and_merges(files, tokenizer_class)
        if "tokenizer.model" in files:
            return _from_sentencepiece(files["tokenizer.model"], has_json=False)
        raise ConvlibError(
            "The source has no tokenizer.json or tokenizer.model, which GGUF needs. Copy the model's own beside it."
        )
    model = tokenizer.model
    if model.type != "BPE" or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise _untranslatable(f"tokenizer.json is a {model.type!r:.40} tokenizer of a kind")
    if tokenizer.is_byte_level:
        # llama.cpp skips NFC, which nearly all text is in already.
        if others := [step.get("type") for step in tokenizer.normalizers if step.get("type") != "NFC"]:
            raise _untranslatable(f"tokenizer.json has a {others[0]!r:.40} normalizer")
        splitting = splitting_name(tokenizer.pre_tokenizers, bool(model.ignore_merges))
        return _byte_level(tokenizer.vocab, tokenizer.merge_lines(), splitting)
    keys = _sentencepiece_keys(_adds_space(tokenizer))
    if "tokenizer.model" in files:
        pieces = _from_sentencepiece(files["tokenizer.model"], has_json=True)
        added = {token.id for token in tokenizer.added_tokens}
        if all(pieces.texts.get(id) == text or id in added for text, id in tokenizer.vocab.items()):
            return Tokens(pieces.texts, keys, pieces.kinds, pieces.scores, pieces.special)
    return _from_merge_ranks(tokenizer, keys)


def class_splitting(tokenizer_class: str) -> str | None:
    return CLASS_SPLITTINGS.get(tokenizer_class.removesuffix("Fast"))


def _untranslatable(what: str) -> ConvlibError:
    return ConvlibError(
        f"{what} that llama.cpp lacks for this model, so it would give wrong tokens. Choose another target."
    )


def _by_id(vocab: Mapping[str, int]) -> dict[int, str]:
    texts = {id: text for text, id in vocab.items()}
    if len(texts) < len(vocab):
        text = next(text for text, id in vocab.items() if texts[id] != text)
        raise ConvlibError(f"The tokenizer gives {text!r} and {texts[vocab[text]]!r} one id. Download it again.")
    return texts


def _byte_level(vocab: Mapping[str, int], merges: Iterable[str], splitting: str) -> Tokens:
    return Tokens(_by_id(vocab), {"model": string("gpt2"), "pre": string(splitting), "merges": strings(merges)})


def _from_vocab_and_merges(files: Files, tokenizer_class: str) -> Tokens:
    splitting = class_splitting(tokenizer_class)
    if splitting is None:
        raise ConvlibError(
            "The source has vocab.json but no tokenizer.json, which says how text is split. "
            "Load the tokenizer with transformers and save it again."
        )
    lines = files["merges.txt"].read_text().replace("\r\n", "\n").split("\n")
    merges = (line for line in lines if line and not line.startswith("#version"))
    return _byte_level(read_typed(files["vocab.json"], dict[str, TokenId]), merges, splitting)


def _sentencepiece_keys(adds_space: bool) -> dict[str, Value]:
    return {"model": string("llama"), "pre": string("default"), "add_space_prefix": boolean(adds_space)}


def _adds_space(tokenizer: TokenizerJson) -> bool:
    """Whether a space is put before the text. Any step that SentencePiece would not take is refused."""
    adds_space = False
    for step in (*tokenizer.normalizers, *tokenizer.pre_tokenizers):
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                adds_space = True
            case {"type": "Metaspace"}:
                adds_space |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space") is not False
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass
            case _:
                raise _untranslatable(f"tokenizer.json has a {step.get('type')!r:.40} step")
    return adds_space


def _from_sentencepiece(file: SourceFile, has_json: bool) -> Tokens:
    from gguf import TokenType
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(file.read())
    except DecodeError:
        model = ModelProto()
    if not model.pieces or not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ConvlibError(f"{file.name} is not a SentencePiece model. Download it again.")
    trainer = model.trainer_spec
    if not has_json and (trainer.model_type != trainer.BPE or model.normalizer_spec.precompiled_charsmap):
        raise _untranslatable(f"{file.name} uses a unigram model or a normalizer")
    # A tokenizer.json lists the pieces that are matched whole among its added tokens.
    normal = (TokenType.NORMAL, TokenType.USER_DEFINED) if has_json else (TokenType.NORMAL,)
    return Tokens(
        {id: piece.piece for id, piece in enumerate(model.pieces)},
        _sentencepiece_keys(model.normalizer_spec.add_dummy_prefix),
        {id: piece.type for id, piece in enumerate(model.pieces) if piece.type not in normal},
        {id: piece.score for id, piece in enumerate(model.pieces)},
        {"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id},
    )


def _from_merge_ranks(tokenizer: TokenizerJson, keys: dict[str, Value]) -> Tokens:
    """A token scores by the first merge that makes it. Equal scores would merge from the left instead."""
    from gguf import TokenType

    vocab = tokenizer.vocab
    scores: dict[int, float] = {}
    for merge in tokenizer.merges():
        if (id := vocab.get(merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge))) is not None:
            scores.setdefault(id, -len(scores))
    kinds: dict[int, int] = {id: TokenType.BYTE for text, id in vocab.items() if BYTE_TOKEN.fullmatch(text)}
    return Tokens(_by_id(vocab), keys, kinds, dict.fromkeys(vocab.values(), -len(scores) - 1.0) | scores)
