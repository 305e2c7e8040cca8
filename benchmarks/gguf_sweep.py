"""llama.cpp's logits on the gguf target's output against transformers', with each setting moved off its default.

Run `python -m benchmarks.gguf_sweep`. It prints the table in docs/gguf.md, and fails if any case differs.
"""

import argparse
import logging
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from transformers.utils.logging import disable_progress_bar

from benchmarks.sweep.moves import LONGER, Config, Move, moves, omissions
from benchmarks.sweep.reference import PROMPT, Reference, distance, tiny_config
from benchmarks.sweep.sizes import SMALL
from convlib.errors import ConvlibError
from convlib.tasks import convert
from convlib.tasks.targets.gguf.architectures import ARCHITECTURES
from tests.support.llama_cpp import SHORTEST_CONTEXT, all_logits, only_file, values
from tests.support.vocabularies import save_numbered_tokens

TOLERANCE = 1e-4
GELU_TOLERANCE = 3e-3
"""llama.cpp looks GELU up in a table of F16."""
VERDICTS = ("agrees", "capped", "refused", "known", "differs", "idle")
STARTS: dict[str, Config] = {"qwen3_moe": {"norm_topk_prob": True}, "gpt_oss": {"rope_parameters": {"truncate": True}}}
"""For the types whose defaults llama.cpp cannot compute. Moves go back to those."""
UNROUNDED_YARN = ("rope: yarn, truncate", "rope_parameters left out")


@dataclass(frozen=True)
class Outcome:
    verdict: str
    """`capped` agrees up to the shorter context that the file declares. `known` is gpt-oss's unrounded YaRN.

    `idle` agrees, but the move does not show in transformers' logits, so it proves nothing.
    """
    detail: str = ""


def sweep(model_type: str, scratch: Path, chosen: str = "") -> dict[str, Outcome]:
    """The outcome of the defaults, and of each move in whose name the pattern `chosen` is found."""
    base = tiny_config(model_type, STARTS.get(model_type))
    tolerance = GELU_TOLERANCE if model_type.startswith("gemma") else TOLERANCE
    unmoved = Reference(base).logits()
    outcomes = {}
    for name, move, expected in _cases(base, chosen):
        outcome = _judge(base, move, expected, tolerance, scratch)
        must_show = name != "defaults" and not name.endswith(("left out", "switched off"))
        if outcome.verdict == "agrees" and must_show and distance(expected, unmoved) < 3 * tolerance:
            outcome = Outcome("idle")
        if outcome.verdict == "differs" and model_type == "gpt_oss" and name in UNROUNDED_YARN:
            outcome = Outcome("known", outcome.detail)
        outcomes[name] = outcome
    return outcomes


def _cases(base: Config, chosen: str) -> Iterator[tuple[str, Move, np.ndarray]]:
    for name, move in ({"defaults": Move()} | moves(base) | omissions(base)).items():
        if name.startswith("vision_config") or not (name == "defaults" or re.search(chosen, name)):
            continue
        if name.endswith("short prompt"):
            move = Move(_with_original_context(move.changes))
        try:
            expected = Reference(base, move).logits()
        except Exception:
            continue  # transformers has no such model.
        yield name, move, expected


def _with_original_context(changes: Config) -> Config:
    """llama.cpp takes LongRoPE's short factors if its context fits the original one, and has no context of LONGER."""
    nested = {key: _with_original_context(value) for key, value in changes.items() if isinstance(value, dict)}
    return {key: SHORTEST_CONTEXT if value == LONGER else value for key, value in changes.items()} | nested


def _judge(base: Config, move: Move, expected: np.ndarray, tolerance: float, scratch: Path) -> Outcome:
    source, output = scratch / "source", scratch / "output"
    for folder in (source, output):
        shutil.rmtree(folder, ignore_errors=True)
    reference = Reference(base, move)
    reference.save(source)
    save_numbered_tokens(source, SMALL["vocab_size"])
    try:
        convert(source, "gguf", quant="F32", output=output, jobs=1)
    except ConvlibError as error:
        return Outcome("refused", str(error))
    file = only_file(output)
    keys = values(file)
    context = keys[f"{keys['general.architecture']}.context_length"]
    found = all_logits(file, "".join(f"<{id}>" for id in PROMPT[0]), scratch)
    # Dynamic rope scales all of a prompt that is too long, so transformers gets no more than the context.
    gap = distance(found[:context], reference.logits(PROMPT[:, :context]))
    if gap > tolerance:
        return Outcome("differs", f"{gap:.2g}")
    if context >= len(expected):
        return Outcome("agrees", f"{gap:.2g}")
    # The declared context must be all that is right.
    if distance(found[context], expected[context]) <= tolerance:
        return Outcome("differs", f"right beyond its context of {context}")
    return Outcome("capped", f"{context} tokens")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(ARCHITECTURES), help="model types")
    parser.add_argument("--moves", default="", help="a regular expression, such as 'rope|window'")
    parser.add_argument("--list", nargs="*", default=["differs"], choices=VERDICTS, help="the verdicts to list")
    flags = parser.parse_args()
    logging.disable()
    disable_progress_bar()
    results = {}
    for model_type in flags.types:
        with TemporaryDirectory() as scratch:
            results[model_type] = sweep(model_type, Path(scratch), flags.moves)
        for name, outcome in results[model_type].items():
            if outcome.verdict in flags.list:
                print(f"{model_type}, {name}: {outcome.verdict} {outcome.detail}", flush=True)
    print("| `model_type` |", " | ".join(VERDICTS), "|")
    for model_type, outcomes in results.items():
        verdicts = [outcome.verdict for outcome in outcomes.values()]
        print(f"| `{model_type}` |", " | ".join(str(verdicts.count(verdict)) for verdict in VERDICTS), "|")
    return any(outcome.verdict == "differs" for outcomes in results.values() for outcome in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
