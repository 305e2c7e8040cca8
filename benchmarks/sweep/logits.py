"""Comparing one architecture's logits in MLX with those in transformers, at its defaults and under every move.

A conversion costs thirty times what the two forward passes do. So the defaults, the moves that touch the head, and all
moves that agree taken together go through `convert`. A move alone goes through the target's respelling only, and the
real loader reads the result.
"""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.sweep.compare import load_strictly
from benchmarks.sweep.images import Inputs, small_images, text_alone, with_image
from benchmarks.sweep.moves import Move, moves, omissions
from benchmarks.sweep.reference import PROMPT, Reference, distance, tiny_config
from benchmarks.sweep.trial import one_line
from convlib.errors import ConvlibError
from convlib.model.config import text_config
from convlib.tasks import convert
from convlib.tasks.targets.mlx.published import HAVE_INNER_TOWER
from convlib.tasks.targets.mlx.respelling import respell

TOLERANCE = 0.003
"""Above the gap between GELU and its usual approximations, which MLX's models take freely."""
VISIBLE = 3 * TOLERANCE
REARRANGED = ("gpt2", "gpt_oss", "qwen3_vl_moe", *HAVE_INNER_TOWER)
"""Their loaders take the weights only once convlib has converted them."""
DEFAULTS, IMAGE, TOGETHER = "defaults", "an image", "all together"


@dataclass
class Findings:
    """The name of each case, under what came of it."""

    untried: str = ""
    agrees: list[str] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)
    """These agree too, but hardly move transformers' logits, and so prove little."""
    capped: list[str] = field(default_factory=list)
    """These agree up to the shorter context that the output declares."""
    refused: dict[str, str] = field(default_factory=dict)
    needless: dict[str, str] = field(default_factory=dict)
    """These are refused, though they would agree."""
    differs: dict[str, float | str] = field(default_factory=dict)
    """The distance, or why the output does not run."""

    def summary(self) -> dict[str, Any]:
        """What is kept in logits.json: counts of what went well, and the names of the rest."""
        counts = {"agrees": len(self.agrees), "idle": len(self.idle), "capped": len(self.capped)}
        stopped = {"untried": self.untried, "refused at its defaults": self.refused.get(DEFAULTS)}
        named = {"refused": sorted(self.refused), "needless": self.needless, "differs": self.differs}
        return {
            key: value for key, value in (stopped | counts | {"image": IMAGE in self.agrees} | named).items() if value
        }


def compare(architecture: str, loader: str, scratch: Path, chosen: Callable[[str], object] = bool) -> Findings:
    try:
        sweep = Sweep(loader, scratch, tiny_config(architecture, small_images(tiny_config(architecture))))
        reference = Reference(sweep.base)
        reference.logits()
    except Exception as error:
        return Findings(untried=one_line(error))
    sweep.judge(DEFAULTS, reference, converted=True)
    if DEFAULTS in sweep.findings.agrees:
        if loader == "mlx-vlm" and sweep.base.get("vision_config"):
            sweep.add_image(reference)
        sweep.move_all(reference, chosen)
    return sweep.findings


@dataclass
class Sweep:
    loader: str
    scratch: Path
    base: dict[str, Any]
    findings: Findings = field(default_factory=Findings)
    has_image: bool = False
    saved: dict[object, Path] = field(default_factory=dict)
    """The folder of each set of shapes."""

    def add_image(self, reference: Reference) -> None:
        self.has_image = True
        self.judge(IMAGE, reference, converted=True)
        self.has_image = IMAGE in self.findings.agrees

    def move_all(self, unmoved: Reference, chosen: Callable[[str], object]) -> None:
        before = unmoved.logits(**self._inputs(unmoved))
        every = {name: move for name, move in (moves(self.base) | omissions(self.base)).items() if chosen(name)}
        for name, move in every.items():
            if name.startswith("vision_config") and not self.has_image:
                continue
            if reference := _built(self.base, move):
                self.judge(name, reference, "tie_word" in name, None if name.endswith("left out") else before)
        # Moves of one subject, such as the kinds of rope, exclude each other. The last of each stands for them.
        agreeing = [name for name in self.findings.agrees if name in every and not every[name].edits]
        by_subject = {name.partition(":")[0]: every[name] for name in agreeing}
        if reference := _built(self.base, *by_subject.values()):
            self.judge(TOGETHER, reference, converted=True)

    def judge(self, name: str, reference: Reference, converted: bool, unmoved: np.ndarray | None = None) -> None:
        try:
            inputs = self._inputs(reference)
            expected = reference.logits(**inputs)
            self._source(reference)
        except Exception as error:
            # transformers builds such a model, but cannot run or save it.
            self.findings.untried = one_line(error) if name == DEFAULTS else ""
            return
        try:
            output = self._converted(reference) if converted else self._respelt(reference)
            model = load_strictly(self.loader, output)
        except Exception as error:
            # Whatever the loader raises, the tracer hears first.
            refused = isinstance(error, ConvlibError) or not converted
            (self.findings.refused if refused else self.findings.differs)[name] = one_line(error)
            return
        cap = _cap(reference.config, json.loads((output / "config.json").read_text()))
        gap = _gap(model, inputs, expected[:cap])
        agrees = isinstance(gap, float) and gap <= TOLERANCE
        if faults := respell(reference.config, self.loader).faults:
            (self.findings.needless if agrees else self.findings.refused)[name] = faults[0]
        elif not agrees:
            self.findings.differs[name] = gap
        elif cap is not None and cap < len(expected):
            self.findings.capped.append(name)
        elif unmoved is not None and distance(expected, unmoved) < VISIBLE:
            self.findings.idle.append(name)
        else:
            self.findings.agrees.append(name)

    def _inputs(self, reference: Reference) -> Inputs:
        return with_image(reference.model, PROMPT) if self.has_image else text_alone(reference.model, PROMPT)

    def _source(self, reference: Reference) -> Path:
        shapes = reference.shapes()
        if shapes not in self.saved:
            self.saved[shapes] = self.scratch / f"source-{len(self.saved)}"
            reference.save(self.saved[shapes])
        (self.saved[shapes] / "config.json").write_text(json.dumps(reference.config))
        return self.saved[shapes]

    def _converted(self, reference: Reference) -> Path:
        output = self.scratch / "output"
        shutil.rmtree(output, ignore_errors=True)
        convert(self._source(reference), output=output, loader=self.loader, dtype="float32", jobs=1)
        return output

    def _respelt(self, reference: Reference) -> Path:
        reading = respell(reference.config, self.loader)
        folder = self._source(reference)
        if reading.architecture in REARRANGED:
            folder = folder.with_suffix(".converted")
            if not folder.exists():
                self._converted(reference).rename(folder)
        (folder / "config.json").write_text(json.dumps(reading.config))
        return folder


def _built(base: dict[str, Any], *chosen: Move) -> Reference | None:
    with suppress(Exception):
        return Reference(base, *chosen)
    return None


def _cap(source: dict[str, Any], output: dict[str, Any]) -> int | None:
    before, after = (text_config(config).get("max_position_embeddings") for config in (source, output))
    return after if before and after and after < before else None


def _gap(model: Any, inputs: Inputs, expected: np.ndarray) -> float | str:
    """The distance over the positions that are expected, or why there is none."""
    try:
        # mlx-lm's loader returns the config too.
        found = _mlx_lm_logits(model[0], inputs) if isinstance(model, tuple) else _mlx_vlm_logits(model, inputs)
    except Exception as error:
        return one_line(error)
    if len(found) != inputs["tokens"].size or not np.isfinite(found).all():
        return "no finite logits for each token"
    return round(distance(found[: len(expected)], expected), 4)


def _mlx_lm_logits(model: Any, inputs: Inputs) -> np.ndarray:
    cache = import_module("mlx_lm.models.cache").make_prompt_cache(model)
    return np.array(model(mx.array(inputs["tokens"]), cache=cache)[0])


def _mlx_vlm_logits(model: Any, inputs: Inputs) -> np.ndarray:
    """The calls with which mlx-vlm's generation takes in a prompt."""
    others = {name: mx.array(array) for name, array in inputs.items()}
    tokens, pixels = others.pop("tokens"), others.pop("pixel_values", None)
    embedded = model.get_input_embeddings(tokens, pixels, mask=mx.ones_like(tokens), **others)
    others |= {name: value for name, value in embedded.to_dict().items() if value is not None}
    import_module("mlx_vlm.generate.ar")._prepare_image_prefill(model.language_model, tokens, others)
    cache = import_module("mlx_vlm.models.cache").make_prompt_cache(model.language_model)
    return np.array(model.language_model(tokens, cache=cache, **others).logits[0])
