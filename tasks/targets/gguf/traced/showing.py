"""The folder that the converter is shown: the model's settings with convlib's corrections, and no code or weight."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from convlib.cache import remembered
from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.formats.safetensors import read_header
from convlib.model import Model
from convlib.model.config import Config, chat_templates
from convlib.model.names import RECOMPUTED
from convlib.model.tokenizer_json import read_tokenizer
from convlib.sources import kinds
from convlib.tasks.targets.gguf.added_tokens import SETTINGS
from convlib.tasks.targets.gguf.special_tokens import added_around
from convlib.tensor.base import Tensor
from convlib.tensor.encoding import encode, moves
from convlib.tensor.layout import reinterpret
from convlib.tensor.mlx_encoding import mlx_encoding
from convlib.tracer.llama_cpp.messages import WEIGHTS

STORED_MASK = re.compile(r".*\.(attn|attention)\.(masked_)?bias")
ROBERTAS_HEAD = {"bert.pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}
HIDDEN_KINDS = (kinds.MODEL_CARD, kinds.LICENCE)


def shown_tensors(model: Model) -> dict[tuple[str, str], Tensor]:
    """By file and name. The converter fails on some of the tables that every loader computes again."""
    shown: dict[tuple[str, str], Tensor] = {}
    rename = _renaming(model.config)
    for name, tensor in model.tensors.items():
        is_mask = STORED_MASK.fullmatch(name) and len(tensor.shape) in (0, 4)
        if not is_mask and not RECOMPUTED.fullmatch(name):
            shown[WEIGHTS, rename(name)] = tensor
    if str(model.config.get("model_type")).startswith("deepseek_v4"):
        shown |= {(WEIGHTS, name): part for name, part in _packed_experts(model.tensors).items()}
    for path, file in model.files.items():
        if path.endswith(".safetensors"):
            shown |= {(path, name): tensor for name, tensor in read_header(file).tensors.items()}
    return dict(sorted(shown.items()))


def _renaming(config: Config) -> Callable[[str], str]:
    if config.get("architectures") == ["BertForSequenceClassification"]:
        return _as_robertas_head
    vision = config.get("vision_config")
    has_siglip = isinstance(vision, dict) and str(vision.get("model_type")).startswith("siglip")
    return _as_published_siglip if has_siglip else str


def _as_robertas_head(name: str) -> str:
    """BERT scores through its pooler, which the converter drops. RoBERTa's head is the same two layers."""
    module, _, part = name.rpartition(".")
    return f"{ROBERTAS_HEAD[module]}.{part}" if module in ROBERTAS_HEAD else name


def _as_published_siglip(name: str) -> str:
    """transformers 5 saves a SigLIP tower without its inner module's name."""
    return name if "vision_model." in name else name.replace("vision_tower.", "vision_tower.vision_model.")


def _packed_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The converter takes DeepSeek V4's experts only as they were published, so their codes are put back."""
    mxfp4 = mlx_encoding("mxfp4")
    packed: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and moves(tensor, mxfp4):
            codes, scales = encode(tensor, mxfp4)
            packed |= {name: reinterpret(codes, "I8"), name.removesuffix("weight") + "scale": scales}
    return packed


def shown_files(model: Model) -> dict[str, SourceFile]:
    return {
        path: file
        for path, file in model.files.items()
        if not path.endswith((".py", ".safetensors", *kinds.PICKLES)) and kinds.carried_kind(path) not in HIDDEN_KINDS
    }


def folder_key(model: Model) -> object:
    """Equal for models whose folders would be."""
    digests = {path: _content_digest(file) for path, file in shown_files(model).items()}
    return json.dumps(model.config), digests, _card_title(model)


def write_folder(model: Model, folder: Path) -> None:
    files = shown_files(model)
    folder.mkdir()
    for path, file in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(file.read())
    (folder / kinds.CONFIG).write_text(json.dumps(model.config))
    (folder / kinds.CARD).write_bytes(_card_title(model))
    if SETTINGS in files:
        (folder / SETTINGS).write_text(json.dumps(_tokenizer_settings(files)))


def _card_title(model: Model) -> bytes:
    """The converter tells a reranker by it. It would copy the card's other fields into the file."""
    card = model.files[kinds.CARD].read() if kinds.CARD in model.files else b""
    title = re.search(rb"^# [ -~]*", card, re.MULTILINE)
    return title[0] if title else b""


def _content_digest(file: SourceFile) -> bytes:
    """Not its identity, which a copy does not share and a new file does not have yet."""

    def digest() -> bytes:
        return file.hash_range(xxh3_128(), 0, file.size).digest()

    return remembered("content", file.identity, digest) if file.identity else digest()


def _tokenizer_settings(files: Mapping[str, SourceFile]) -> dict[str, Any]:
    """Where files contradict each other, these say what transformers goes by."""
    settings = files[SETTINGS].read_json()
    if "chat_template" in settings and (templates := chat_templates(files)):
        named = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else named
    flags = [role for role in ("bos", "eos") if f"add_{role}_token" in settings]
    if flags and "tokenizer.json" in files:
        # The converter may know what to do with a post-processor that convlib does not.
        with suppress(ConvlibError):
            tokenizer = read_tokenizer(files["tokenizer.json"])
            around = added_around(tokenizer, {token.content: token.id for token in tokenizer.added_tokens})
            settings |= {f"add_{role}_token": role in around for role in flags}
    return settings
