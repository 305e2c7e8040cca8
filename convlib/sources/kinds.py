"""What a file's name says of it. Only the kinds that are listed here go with a model, since outputs get published."""

import re
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Kind:
    name: str
    limit: int | None
    """The most bytes that such a file may have. Parsed JSON can take twenty times its size in memory."""


SETTINGS = Kind("settings", 8 * MIB)
# It lists every added token, and a speech model has tens of thousands.
TOKENIZER_SETTINGS = Kind("tokenizer settings", 16 * MIB)
VOCABULARY = Kind("vocabulary", 64 * MIB)
TEMPLATE = Kind("chat template", MIB)
MODEL_CARD = Kind("model card", 8 * MIB)
LICENCE = Kind("licence", 8 * MIB)
CODE = Kind("code", 8 * MIB)
INDEX = Kind("index", 64 * MIB)
DATA = Kind("data", None)
"""What the model's code, its processor or a sentence-transformers module loads, and convlib only copies."""

_CARRIED = {
    SETTINGS: (
        r"(generation|processor|preprocessor|video_preprocessor|audio_tokenizer)_config\.json",
        r"(modules|config_sentence_transformers|sentence_[a-z-]+_config|router_config)\.json",
        r"(special_tokens_map|chat_template|normalizer|alphabet|speaker_embeddings_path|model_info)\.json",
        *map(re.escape, QUANTIZATION),
    ),
    TOKENIZER_SETTINGS: (r"(tokenizer_config|added_tokens)\.json",),
    VOCABULARY: (
        r"tokenizer(\.[0-9]+\.[0-9]+\.[0-9]+)?\.json|tokenizer\.model(\.v[0-9m]+)?|tekken\.json",
        r"(spiece|sentencepiece|sentencepiece\.bpe|spm|spm_char|tiktoken)\.model|(source|target)\.spm|\w+\.tiktoken",
        r"(vocab|vocab-src|vocab-tgt|entity_vocab|target_vocab|word_shape|word_pronunciation|emoji|byte_maps)\.json",
        r"(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer",
    ),
    TEMPLATE: (r"chat_template\.jinja",),
    MODEL_CARD: (r"(?i:readme\.md)",),
    LICENCE: (
        r"(?i:([\w.-]*[_-])?(licen[cs]es?|notices?|copying|use_policy|usage_policy)"
        r"([_-][\w-]+(\.[0-9]+)?|\.(model|code|apache|mit))?(\.(md|txt|rst|pdf|html|docx))?)",
    ),
    # Qwen2.5-Omni's voices, and a table that mlx-vlm reads for DeepSeek.
    DATA: (r"spk_dict\.pt|engram_token_map\.json",),
}
CARRIED = {kind: re.compile("|".join(patterns), re.ASCII) for kind, patterns in _CARRIED.items()}

# The subfolders that transformers looks in by name, and the files that it takes from each.
TOKENIZER_FOLDER = re.compile(
    r"(qformer|protein|alignment|instruct|decoder|question_encoder|generator|char|bpe|wp|audio|speech|text)_tokenizer"
)
OTHER_FOLDERS = {
    "additional_chat_templates": (TEMPLATE, re.compile(r".+\.jinja")),
    "custom_generate": (CODE, re.compile(r"generate\.py|requirements\.txt")),
    "language_model": (DATA, re.compile(r"attrs\.json|unigrams\.txt|[\w.-]*gram[\w.-]*\.(arpa|bin)")),
    "speaker_embeddings": (DATA, re.compile(r".+\.npy")),
}

_IRRELEVANT = (
    # What Trainer, accelerate, DeepSpeed and torchtune need to go on training.
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint|recipe_state|dl_state_dict)"
    r"(_[0-9]+)?\.(pt|pth|bin|pkl|safetensors)",
    r"(training_args|pytorch_model_fsdp)\.bin|latest|zero_to_fp32\.py|(global_step|checkpoint-|epoch_)[0-9]+/",
    r"recipe_state/|[0-9]+_adapters\.safetensors",
    # The records of a run, from Trainer, LLaMA-Factory, axolotl and torchtune.
    r"(trainer_state|(all|train|eval|predict)_results|original_repo_id|swanlab_public_config)\.json",
    r"(training_args|llamaboard_config|torchtune_config)\.yaml|trainer_log\.jsonl|running_log\.txt|debug\.log",
    r"training_\w+\.png|events\.out\.tfevents\..*|(runs|logs|wandb)/",
    # The same weights for other programs.
    r"(pytorch_model|tf_model|flax_model|rust_model|openvino_model|adapter_model)([.-].*)?\.(bin|pt|h5|msgpack|ot|xml)",
    r".*\.(gguf|onnx|onnx_data|tflite)|.*\.(bin|h5|msgpack)\.index(\.\w+)?\.json|Modelfile|(onnx|openvino|coreml|original)/",
    # What describes these very files, and what other programs leave behind.
    r"conversion\.json|MANIFEST\.json|SHA256SUMS|configuration\.json|.*\.lock",
    r"Thumbs\.db|desktop\.ini|(__pycache__|__MACOSX)/",
)
IRRELEVANT = re.compile("|".join(_IRRELEVANT))

# A name can fit a kind and still say that the file is a secret or a backup, as license_key.txt does.
PRIVATE = re.compile(
    r"secret|credential|passw|(?<![a-z])(token(?!_map)|keys?|auth|env|private|bak|backup|old|orig|copy)(?![a-z])",
    re.IGNORECASE,
)


def carried_kind(name: str) -> Kind | None:
    """The kind of a file that goes with every model that has one."""
    if PRIVATE.search(name):
        return None
    return next((kind for kind, pattern in CARRIED.items() if pattern.fullmatch(name)), None)


def is_irrelevant(path: str) -> bool:
    """Whether no loader takes a file, or a folder with its slash, for a part of the model."""
    return IRRELEVANT.fullmatch(path) is not None
