"""What a file's name says of it. Only the kinds that are listed here go with a model, since outputs get published.

The tables are plain strings, as compiling them to patterns would take a tenth of a run with nothing to do.
"""

import re
from typing import NamedTuple

MIB = 1 << 20
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
CARD = "README.md"
MODULES = "modules.json"
QUANTIZATION = ("quantization.json", "quantize_config.json", "hf_quant_config.json")
ONLY_READ = (ADAPTER_CONFIG, *QUANTIZATION)
"""These describe the source's own weights, and would be wrong beside an output's."""

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
IN_PROGRESS = (".incomplete", ".part", ".partial", ".aria2", ".crdownload", ".tmp")
DIGITS = "0123456789"


class FileKind(NamedTuple):
    name: str
    limit: int | None
    """The most bytes that such a file may have."""


SETTINGS = FileKind("settings", 8 * MIB)
# It lists every added token, and a speech model has tens of thousands.
TOKENIZER_SETTINGS = FileKind("tokenizer settings", 16 * MIB)
VOCABULARY = FileKind("vocabulary", 64 * MIB)
TEMPLATE = FileKind("chat template", MIB)
MODEL_CARD = FileKind("model card", 8 * MIB)
LICENCE = FileKind("licence", 8 * MIB)
CODE = FileKind("code", 8 * MIB)
INDEX = FileKind("index", 64 * MIB)
DATA = FileKind("data", None)
"""What the model's code, its processor or a sentence-transformers module loads, and convlib only copies."""

NAMES = {
    SETTINGS: (
        *("generation_config.json", "special_tokens_map.json", "chat_template.json", "normalizer.json"),
        *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
        *("audio_tokenizer_config.json", "alphabet.json", "speaker_embeddings_path.json"),
        *(MODULES, "config_sentence_transformers.json", "router_config.json", "model_info.json", *QUANTIZATION),
    ),
    TOKENIZER_SETTINGS: ("tokenizer_config.json", "added_tokens.json"),
    VOCABULARY: (
        *("tokenizer.json", "tekken.json", "vocab.json", "merges.txt", "vocab.txt", "dict.txt", "bpe.codes"),
        *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
        *("spm.model", "spm_char.model", "source.spm", "target.spm", "prophetnet.tokenizer"),
        *("vocab-src.json", "vocab-tgt.json", "entity_vocab.json", "target_vocab.json"),
        *("word_shape.json", "word_pronunciation.json", "emoji.json", "byte_maps.json"),
    ),
    TEMPLATE: ("chat_template.jinja",),
    # Qwen2.5-Omni's voices, and a table that mlx-vlm reads for DeepSeek.
    DATA: ("spk_dict.pt", "engram_token_map.json"),
}
KIND_OF = {name: kind for kind, names in NAMES.items() for name in names}
LICENCES = ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY", "USAGE_POLICY", "TERMS_OF_USE")
LICENCE_SUFFIXES = ("", "md", "txt", "rst", "pdf", "html", "docx", "model", "code", "apache", "mit")

# A processor saves each tokenizer after its first in a folder such as qformer_tokenizer.
TOKENIZER_USES = {
    *("qformer", "protein", "alignment", "instruct", "decoder", "question_encoder", "generator"),
    *("char", "bpe", "wp", "audio", "speech", "text"),
}
TOKENIZER_FOLDERS = {f"{use}_tokenizer" for use in TOKENIZER_USES}
# The other subfolders that transformers looks in by name, and the endings of the files that it takes from each.
OTHER_FOLDERS = {
    "additional_chat_templates": (TEMPLATE, (".jinja",)),
    "custom_generate": (CODE, ("requirements.txt",)),
    "language_model": (DATA, ("attrs.json", "unigrams.txt", ".arpa", "gram.bin")),
    "speaker_embeddings": (DATA, (".npy",)),
}

# What Trainer, accelerate, DeepSpeed and torchtune need to go on training. A number may follow these.
TRAINING_STATE = {
    *("optimizer", "scheduler", "scaler", "sampler", "rng_state", "random_states", "dl_state_dict"),
    *("custom_checkpoint", "recipe_state", "training_args", "pytorch_model_fsdp"),
}
IRRELEVANT_FOLDERS = {
    *("checkpoint", "global_step", "epoch", "recipe_state", "runs", "logs", "wandb"),
    *("onnx", "openvino", "coreml", "original", "__pycache", "__MACOSX"),
}
IRRELEVANT_FILES = {
    # The records of a run, from Trainer, DeepSpeed, LLaMA-Factory, axolotl and torchtune.
    *("trainer_state.json", "all_results.json", "train_results.json", "eval_results.json", "predict_results.json"),
    *("latest", "zero_to_fp32.py", "training_args.yaml", "llamaboard_config.yaml", "swanlab_public_config.json"),
    *("trainer_log.jsonl", "running_log.txt", "training_loss.png", "training_eval_loss.png"),
    *("debug.log", "torchtune_config.yaml", "original_repo_id.json"),
    # What describes these very files, and what other programs leave behind.
    *("conversion.json", "MANIFEST.json", "SHA256SUMS", "configuration.json", "Modelfile", "Thumbs.db", "desktop.ini"),
}
# The same weights for other programs.
COPIES = ("pytorch_model", "tf_model", "flax_model", "rust_model", "openvino_model", "adapter_model")
COPY_SUFFIXES = {"bin", "pt", "h5", "msgpack", "ot", "xml"}
IRRELEVANT_ENDINGS = (".gguf", ".onnx", ".onnx_data", ".tflite", ".lock")

SECRETS = ("secret", "credential", "passw")
PRIVATE_WORDS = {"token", "key", "keys", "auth", "env", "private", "bak", "backup", "old", "orig", "copy"}


def carried_kind(name: str) -> FileKind | None:
    """The kind of a file that goes with every model that has one."""
    if name in KIND_OF:
        return KIND_OF[name]
    if is_private(name):
        return None
    if name.lower() == CARD.lower():
        return MODEL_CARD
    if name.startswith("sentence_") and name.endswith("_config.json"):
        return SETTINGS
    # Mistral's tokenizer.model.v3, and a tokenizer.4.0.0.json for some versions of transformers.
    unnumbered = "".join(letter for letter in name if letter not in DIGITS)
    if name.endswith(".tiktoken") or unnumbered in ("tokenizer.model.v", "tokenizer.model.vm", "tokenizer....json"):
        return VOCABULARY
    return LICENCE if _is_licence(name) else None


def is_private(name: str) -> bool:
    """A name can fit a kind and still say that the file is a secret or a backup, as LICENSE_KEY.txt does."""
    words = re.findall("[a-z]+", name.lower())
    return name.endswith("~") or any(word in PRIVATE_WORDS or word.startswith(SECRETS) for word in words)


def is_irrelevant(path: str) -> bool:
    """Whether no loader takes a file, or a folder with its slash, for a part of the model."""
    if path.endswith("/"):
        return path.rstrip(f"/-_{DIGITS}") in IRRELEVANT_FOLDERS
    if path in IRRELEVANT_FILES or path.endswith(IRRELEVANT_ENDINGS) or path.startswith("events.out.tfevents."):
        return True
    stem, *suffixes = path.split(".")
    is_state = stem.rstrip(f"_{DIGITS}") in TRAINING_STATE and path.endswith((*PICKLES, ".safetensors"))
    is_copy = stem.partition("-")[0] in COPIES and not COPY_SUFFIXES.isdisjoint(suffixes)
    # mlx-lm keeps the adapter of every hundredth step, after the step's number.
    return is_state or is_copy or path.lstrip(DIGITS) == "_adapters.safetensors"


def _is_licence(name: str) -> bool:
    """A longer name counts only in capitals, as MODEL_LICENSE does and drivers-license.pdf does not."""
    stem, suffix = name.rsplit(".", 1) if "." in name else (name, "")
    is_document = suffix.lower() in LICENCE_SUFFIXES or (suffix.isdigit() and stem[-1:].isdigit())
    return is_document and name.isascii() and (stem.upper() in LICENCES or any(word in stem for word in LICENCES))
