"""Where the converter would fail on an ordinary checkpoint, or misread it."""

import re
from collections.abc import Iterator
from typing import Any

from convlib.model.config import Config, text_config, with_classic_rope, with_text_setting
from convlib.model.names import in_layer, in_other_tower
from convlib.tracer.llama_cpp.messages import UNKNOWN_SPLITTING

DRAFT_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
DRAFT_NAME = re.compile("mtp|nextn")


def adjust(base: Any, names: list[str]) -> None:
    """`base` is the converter's ModelBase, and `names` are those of the checkpoint's tensors."""
    load = base.load_hparams

    def load_hparams(*args: Any, **kwargs: Any) -> Config:
        # transformers 5 hands over `rope_parameters` alone, and some of the converter's classes read the older keys.
        config = with_classic_rope(load(*args, **kwargs))
        if _has_draft_layers(config, names):
            return config
        # transformers saves a model without its layers for multi-token prediction, but with their count.
        base.no_mtp = True
        for key in filter(text_config(config).get, DRAFT_COUNTS):
            config = with_text_setting(config, key, 0)
        return config

    base.load_hparams = staticmethod(load_hparams)
    _allow_unknown_splitting(base)


def _has_draft_layers(config: Config, names: list[str]) -> bool:
    """They have names of their own, or follow the last layer."""
    if any(map(DRAFT_NAME.search, names)):
        return True
    count = text_config(config).get("num_hidden_layers")
    layers = (in_layer(name) for name in names if not in_other_tower(name))
    return isinstance(count, int) and any(layer and layer.number >= count for layer in layers)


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


def _subclasses(kind: type) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
