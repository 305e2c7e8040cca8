"""Small tokenizers with the structure of the real ones, and text that tells them apart."""

import io
import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

PROSE = (
    "It's 1234567 o'clock, and THEY'LL say we've paid $3.50 for HTTPServer/camelCase at example.com/a/b!\n"
    "The naïve café served Straße, 你好世界, привет мир and ไทย to the other dogs. "
)
AWKWARD = PROSE + "  two  spaces,\ttabs\t\t and\r\nlines\n\n\n x́ 🦙🚀 ½ 3 33 333 3333 ?!...\n/ '''\"\" I'M   done \n"
RULES = {
    "llama-bpe": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    "qwen2": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    "qwen35": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    "seed-coder": "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\r\n]+",
    "tekken": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    ),
    "gpt-4o": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    ),
}
SPLITTINGS = (*RULES, "dbrx", "gpt-2", "smollm", "deepseek-coder")
TEMPLATE = "{% for message in messages %}<|im_start|>{{ message['content'] }}<|im_end|>{% endfor %}"


def pre_tokenizer(name):
    if name in ("gpt-2", "smollm"):
        digits = [pre.Digits(individual_digits=True)] * (name == "smollm")
        return pre.Sequence([*digits, pre.ByteLevel(add_prefix_space=False)])
    if name == "deepseek-coder":
        patterns = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")
        steps = [*(pre.Split(Regex(pattern), "isolated") for pattern in patterns), pre.Digits(individual_digits=True)]
    else:
        pattern = Regex(RULES.get(name, RULES["llama-bpe"]) + r"|\s*[\r\n]+|\s+(?!\S)|\s+")
        steps = [pre.Split(pattern, "removed", invert=True) if name == "dbrx" else pre.Split(pattern, "isolated")]
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def edit_json(path, **changes):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **changes}))


def save_byte_level(folder, name="qwen2", template="$A"):
    """At most 484 tokens. It is trained on unsplit text, so that a wrong way of splitting gives other ids."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = Tokenizer(models.BPE(ignore_merges=name in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=480, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([AWKWARD[at : at + 3] for at in range(len(AWKWARD))], trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer(name), decoders.ByteLevel()
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer.add_special_tokens(markers)
    tokenizer.add_tokens(["<think>"])
    if template != "$A":
        special = [(marker, tokenizer.token_to_id(marker)) for marker in markers]
        tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", chat_template=TEMPLATE, **names)
    return tokenizer


def sentencepiece_json(pieces, scores, adds_space=True):
    """The Tokenizer that transformers derives from a SentencePiece model whose first pieces are unk, bos and eos."""
    vocab = {piece: id for id, piece in enumerate(pieces)}
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = sorted((cut for cut in cuts if set(cut) <= vocab.keys()), key=lambda cut: -scores[vocab["".join(cut)]])
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=pieces[0], byte_fallback=True, fuse_unk=True))
    steps = [normalizers.Prepend("▁")] * adds_space
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in pieces[:3]])
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{pieces[1]} $A", special_tokens=[(pieces[1], 1)])
    return tokenizer


def save_sentencepiece(folder, adds_space=True, markers=("<end_of_turn>",), rstrip=False, **training):
    """About 450 tokens, in both files. The markers are special in tokenizer.json alone."""
    import sentencepiece

    folder.mkdir(parents=True, exist_ok=True)
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", **training}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.split("\n")),
        model_writer=model,
        vocab_size=450,
        hard_vocab_limit=False,
        user_defined_symbols=list(markers[:1]),
        add_dummy_prefix=adds_space,
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(processor.vocab_size()))
    tokenizer = sentencepiece_json(processor.id_to_piece(ids), processor.get_score(ids), adds_space)
    for text in (*markers, "</s>"):
        tokenizer.add_special_tokens([AddedToken(text, rstrip=rstrip and text != "<|endoftext|>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {id: {"content": text, "special": True} for id, text in enumerate(("<unk>", "<s>", "</s>"))}
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "added_tokens_decoder": described}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=TEMPLATE, **names)
    return tokenizer


def save_numbered_tokens(folder, count):
    """Tokens `<4>`, `<5>` and so on, so that a text spells its own ids."""
    tokenizer = Tokenizer(models.BPE({"<0>": 0, "<1>": 1, "a": 2, "aa": 3}, [("a", "a")]))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([f"<{id}>" for id in range(4, count)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token="<1>")
