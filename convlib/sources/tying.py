"""A model's embedding and head, and whether they hold the same values.

Many tied models store their head a second time, and some fine-tunes train it apart but leave the config as it was.
Only the values tell the two apart, so transformers goes by those.
"""

import re
from collections.abc import Mapping

from convlib.cache import remembered
from convlib.tensor.base import Box, Tensor
from convlib.tensor.cast import cast
from convlib.tensor.tiling import boxes

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embeddings?|embed_in|shared)\.weight")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
COMPARED_AT_ONCE = 1 << 20
# Training a head moves every row, and tokens that are trained alone lie at the end.
FIRST_ROWS, LAST_ROWS = 16, 512


def embedding_and_head(tensors: Mapping[str, Tensor]) -> tuple[str | None, str | None]:
    """Their names. Other towers' embeddings lie deeper than the language model's."""
    embedding, head = (min(filter(kind.fullmatch, tensors), key=_depth, default=None) for kind in (EMBEDDING, HEAD))
    return embedding, head


def head_differs(tensors: Mapping[str, Tensor]) -> bool:
    """Whether a head is stored that is no copy of the embedding. Of remote weights, only some rows are compared."""
    names = embedding_and_head(tensors)
    if not all(names):
        return False
    embedding, head = (tensors[str(name)] for name in names)
    if embedding is head or embedding.shape != head.shape or len(head.shape) != 2:
        return False
    leaves = [*embedding.leaves, *head.leaves]
    # A shard that has not arrived. The plan is made again when it has.
    if any(not leaf.file.identity and not leaf.file.cheap_to_reread for leaf in leaves):
        return False
    at_hand = all(leaf.file.cheap_to_reread for leaf in leaves)
    pair = [embedding, head] if embedding.dtype == head.dtype else [cast(embedding, "F32"), cast(head, "F32")]

    def compare() -> bytes:
        compared = boxes(head.shape, COMPARED_AT_ONCE) if at_hand else _ends(*head.shape)
        return b"differs" * any(pair[0].numpy(box).tobytes() != pair[1].numpy(box).tobytes() for box in compared)

    places = [(leaf.file.identity, leaf.offset) for leaf in leaves]
    known = all(identity for identity, _ in places)
    return bool(remembered("heads", (pair, places, at_hand), compare) if known else compare())


def _ends(rows: int, columns: int) -> list[Box]:
    return [(span, (0, columns)) for span in ((0, min(rows, FIRST_ROWS)), (max(0, rows - LAST_ROWS), rows))]


def _depth(name: str) -> tuple[int, str]:
    return name.count("."), name
