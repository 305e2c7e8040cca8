"""llama.cpp's --lora adds B @ A to matrices, and does nothing else. An adapter that does more is refused."""

from collections.abc import Sequence
from dataclasses import dataclass

from convlib.errors import ConvlibError, some
from convlib.formats.gguf import Value
from convlib.model import Model
from convlib.model.llama_cpp import KNOWN_STOPS, SPARE_STOP_KEYS
from convlib.passes.adapters.changes import Change, LowRank, NewRows, Replacement
from convlib.passes.adapters.names import Names
from convlib.passes.tying import CompareHead
from convlib.steps import Step
from convlib.tasks.targets.gguf.added_tokens import SETTINGS
from convlib.tasks.targets.gguf.tokens import class_splitting
from convlib.tasks.targets.gguf.translate import Translation
from convlib.tasks.targets.gguf.vocabulary import FILES, read_vocabulary
from convlib.tensor.cast import cast

MERGE_INSTEAD = "Merge it instead, with --to gguf."
# Ids beyond the embedding, so that new tokens can be named, and one that only pads excused.
SPARE_IDS = 1024
STOP_KEYS = ("eos_token_id", *SPARE_STOP_KEYS)
SPLITTING_KEYS = ("model", "pre", "merges", "add_space_prefix", "add_bos_token", "add_eos_token")


@dataclass(frozen=True, eq=False, repr=False)
class CompareCopy(CompareHead):
    """PEFT saves the embedding and the head beside an adapter that wraps them. They must be the base's own."""

    key: str

    @property
    def name(self) -> str:
        return f"compare:{self.key}"

    def notes(self) -> Sequence[str]:
        if self.result("differs"):
            raise ConvlibError(
                f"The adapter holds a {self.key} that is not the source's, and llama.cpp cannot replace a weight. "
                f"{MERGE_INSTEAD} If the source is only quantized, name the original."
            )
        return ()


def low_ranks(names: Names, changes: Sequence[Change]) -> tuple[list[LowRank], list[Step]]:
    """An adapter's pairs, and the Steps that check its copies of the base's weights."""
    pairs: list[LowRank] = []
    steps: list[Step] = []
    for change in changes:
        if what := _beyond_lora(names, change):
            raise ConvlibError(f"It has {what} ({change.key}), which llama.cpp's --lora cannot apply. {MERGE_INSTEAD}")
        if isinstance(change, Replacement):
            tensors = names.model.tensors
            own = tensors[change.name if change.name in tensors else str(names.embedding)]
            steps.append(CompareCopy(cast(own, change.value.dtype), change.value, change.key))
        elif isinstance(change, LowRank):
            pairs.append(change)
    return pairs, steps


def _beyond_lora(names: Names, change: Change) -> str:
    if isinstance(change, NewRows):
        return "trainable tokens"
    if isinstance(change, Replacement) and not change.shared:
        return "modules_to_save"
    if change.name.endswith("bias"):
        return "trained biases"
    if isinstance(change, LowRank):
        return "DoRA's magnitudes" if change.magnitude else ""
    if not isinstance(change, Replacement) or change.name not in (names.embedding, names.head):
        return "a whole trained weight"
    return "a resized vocabulary" if change.value.shape != names.shape(change.name) else ""


def check_same_settings(base: Translation, adapted: Translation) -> None:
    keys = base.metadata.keys() | adapted.metadata.keys()
    changed = [key for key in keys if base.metadata.get(key) != adapted.metadata.get(key)]
    before, after = (
        {name: weight.numpy().tobytes() for name, weight in each.weights.items() if name.startswith("rope_")}
        for each in (base, adapted)
    )
    changed += [name for name in before.keys() | after.keys() if before.get(name) != after.get(name)]
    if changed:
        raise ConvlibError(
            f"The adapter's folder changes the model's {some(sorted(changed), 3)}, "
            f"which llama.cpp takes from the base. {MERGE_INSTEAD}"
        )


def check_same_tokenizer(base: Model, adapted: Model, rows: int) -> None:
    """Trainers save the tokenizer again, often with another padding token, so its meaning is compared."""
    if all(base.files.get(name) is adapted.files.get(name) for name in FILES):
        return
    old, new = (_tokenizer_keys(model, rows) for model in (base, adapted))
    # transformers 5 saves the rules of the tokenizer's class in place of those that the base's file gave.
    settings = adapted.files[SETTINGS].read_json() if SETTINGS in adapted.files else {}
    if new["pre"].decode() == class_splitting(str(settings.get("tokenizer_class"))):
        new["pre"] = old["pre"]
    old_texts, texts = old["tokens"].decode(), new["tokens"].decode()
    stops, old_stops = ({keys[key].decode() for key in STOP_KEYS if key in keys} for keys in (new, old))
    padding = {new["padding_token_id"].decode()} - stops if "padding_token_id" in new else set()
    if added := [f"{text!r:.40}" for id, text in enumerate(texts) if text != old_texts[id] and id not in padding]:
        what = f"other tokens than the base's ({some(added, 3)})"
    elif rules := [key for key in SPLITTING_KEYS if old.get(key) != new.get(key)]:
        what = f"other rules than the base's ({some(rules, 3)})"
    elif unknown := [f"{texts[id]!r:.40}" for id in sorted(stops - old_stops) if texts[id] not in KNOWN_STOPS]:
        what = f"a new stop token ({some(unknown, 3)})"
    else:
        return
    raise ConvlibError(f"The adapter's tokenizer has {what}, and llama.cpp uses the base's tokenizer. {MERGE_INSTEAD}")


def _tokenizer_keys(model: Model, rows: int) -> dict[str, Value]:
    keys = read_vocabulary(model, rows + SPARE_IDS).metadata
    return {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
