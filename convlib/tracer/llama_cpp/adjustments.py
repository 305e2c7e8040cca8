"""Where the converter would fail on an ordinary checkpoint, or misread it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import AutoTokenizer

from convlib.model.config import Config
from convlib.tracer.llama_cpp.configs import as_published, has_draft_layers, without_draft_layers
from convlib.tracer.llama_cpp.messages import UNKNOWN_SPLITTING


def adjust(script: Mapping[str, Any], names: list[str]) -> None:
    """`script` holds the globals of the converter's script, and `names` are those of the checkpoint's tensors."""
    base = script["ModelBase"]
    load = base.load_hparams

    def load_hparams(*args: Any, **kwargs: Any) -> Config:
        config = as_published(load(*args, **kwargs))
        if "get_model_class" in script:
            _name_language_model(config, script["get_model_class"])
        if has_draft_layers(config, names):
            return config
        base.no_mtp = True
        return without_draft_layers(config)

    base.load_hparams = staticmethod(load_hparams)
    _allow_unknown_splitting(base)
    _report_added_bos()


def _name_language_model(config: Config, find_class: Callable[..., type]) -> None:
    """Of some wrappers the converter knows only the projector, and takes the text's class from the inner config."""

    def knows(mmproj: bool) -> bool:
        try:
            return bool(find_class(config["architectures"][0], mmproj=mmproj))
        except NotImplementedError:
            return False

    text = config.get("text_config")
    if not text or text.get("architectures") or not config.get("architectures") or knows(False) or not knows(True):
        return
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if name := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(text.get("model_type")):
        text["architectures"] = [name]


def _report_added_bos() -> None:
    """transformers 5 says `add_bos_token` is false whatever a tokenizer does, and DeepSeek V3.2 is refused for that."""
    load = AutoTokenizer.from_pretrained

    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        tokenizer = load(*args, **kwargs)
        if hasattr(tokenizer, "_add_bos_token"):
            tokenizer._add_bos_token = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        return tokenizer

    AutoTokenizer.from_pretrained = staticmethod(from_pretrained)  # type: ignore[method-assign]


def _allow_unknown_splitting(base: Any) -> None:
    """The converter knows a pre-tokenizer by a hash of its ids. The parent can still recognise its rules."""

    def forgiving(original: Any) -> Any:
        def name(model: Any, tokenizer: Any) -> str:
            try:
                return original(model, tokenizer)
            except NotImplementedError:
                return UNKNOWN_SPLITTING

        return name

    for kind in _subclasses(base):
        if "get_vocab_base_pre" in vars(kind):
            kind.get_vocab_base_pre = forgiving(kind.get_vocab_base_pre)


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
