"""Judging the tensors that a loader drops: only those that transformers ignores too, or the user, may go."""

import re

from convlib.errors import some
from convlib.model import Model
from convlib.model.config import setting, text_config
from convlib.model.names import embedding_and_head, in_layer, in_other_tower
from convlib.model.tying import is_tied, predicts_tokens
from convlib.passes.tying import head_differs
from convlib.steps import Awaiting, after
from convlib.tasks.targets.mlx.loading import Loaded

CLASSIFIER = re.compile(r"(score|classifier|qa_outputs)\.")
CAUSAL_MASK = re.compile(r".*\.(attn|attention)\.(masked_)?bias")
MEDIA = re.compile(r"vision|visual|audio")


def losses(model: Model, loaded: Loaded) -> list[str] | Awaiting[list[str]]:
    """What the loader drops of the language model, each as the rest of a sentence that starts with the loader."""
    needed = _trained_parts(model, loaded.unused)
    found = [f"drops {some(needed, 3)}, which transformers uses"] if needed else []
    _, head = embedding_and_head(model.tensors)
    # mlx-vlm also loads embedding models, which drop the head because they need none.
    only_embeds = not predicts_tokens(model) or "embedding" in model.config["model_type"]
    if head not in loaded.unused or is_tied(model) or only_embeds:
        return found
    lost_head = f"always uses the embedding in place of {head}, and the two differ"
    return after(head_differs(model.tensors), lambda differs: [*found, lost_head] if differs else found)


def lost_media(loaded: Loaded) -> list[str]:
    """The tensors of vision and audio, if the loader keeps none."""
    if any(MEDIA.search(name) for name in loaded.tensors):
        return []
    return [name for name in loaded.unused if MEDIA.search(name)]


def _trained_parts(model: Model, dropped: list[str]) -> list[str]:
    text = text_config(model.config)
    layers = setting(text, "num_hidden_layers", int, len(model.tensors))
    first_sharing = layers - setting(text, "num_kv_shared_layers", int, 0)

    def is_used(name: str) -> bool:
        place = in_layer(name)
        if not place:
            return CLASSIFIER.match(name) is not None
        # Layers past the config's count predict further tokens, and transformers does not load them either.
        if place.number >= layers or in_other_tower(name):
            return False
        # Gemma's last layers take their keys and values from earlier ones.
        if place.number >= first_sharing and place.rest.startswith(("self_attn.k_", "self_attn.v_")):
            return False
        # Tables of rope and the statistics of activations end otherwise.
        return name.endswith(("weight", "bias")) and not CAUSAL_MASK.fullmatch(name)

    return [name for name in dropped if is_used(name)]
