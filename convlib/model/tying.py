"""Whether a model's head is its embedding. No other module decides that."""

from convlib.model import Model
from convlib.model.config import TIED, text_config
from convlib.model.names import embedding_and_head

PREDICTS_TOKENS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def predicts_tokens(model: Model) -> bool:
    """False for an embedding model or a classifier, which has no head and needs none."""
    embedding, head = embedding_and_head(model.tensors)
    # sentence-transformers saves the backbone alone, under a config that may still name the class with a head.
    is_bare = "modules.json" in model.files or embedding == "embed_tokens.weight"
    if is_bare and not head and text_config(model.config).get(TIED) is False:
        return False
    architectures = model.config.get("architectures")
    return not architectures or any(ending in str(architectures) for ending in PREDICTS_TOKENS)


def is_tied(model: Model) -> bool:
    """For a model that has been through `passes.tying`. A tied head may still be stored, as a copy."""
    embedding, head = embedding_and_head(model.tensors)
    stated = text_config(model.config).get(TIED)
    if not embedding:
        return False
    if head:
        return bool(stated)
    # A wrapper's own word ties the head, whatever its language model's config says.
    return (stated is not False or model.config.get(TIED) is True) and predicts_tokens(model)
