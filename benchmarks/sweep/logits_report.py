"""The part of docs/architectures.md that comes from logits.json."""

import re
from collections.abc import Mapping
from typing import Any

from benchmarks.sweep.listing import listed, row

Results = Mapping[str, Mapping[str, Any]]

# What no config can mend, by a pattern over `LOADER/ARCHITECTURE: CASE`.
KNOWN_DIFFERENCES = {
    r".*: .*longrope, short prompt": (
        "LongRoPE, as in Phi-3.5 and Phi-4-mini, on a prompt within the trained length. MLX takes the long factors at "
        "every length, where transformers takes them only past it"
    ),
    r"mlx-lm/gpt_oss: rope: yarn, truncate": (
        "gpt-oss's `truncate: false`. mlx-lm rounds the ends of YaRN's ramp to whole dimensions"
    ),
    r"mlx-lm/(deepseek_v32|glm_moe_dsa): all together": (
        "Sparse attention over 8 positions, with all other moves at once, each of which agrees alone. "
        "The cause was not traced"
    ),
    r"mlx-lm/recurrent_gemma: defaults": "RecurrentGemma. The cause was not traced",
    r"mlx-vlm/llama4: an image": "Llama 4 with an image. mlx-vlm's tower has a rough approximation of GELU",
    r"mlx-vlm/qwen4_exp: an image": "`qwen4_exp` with an image. The cause was not traced",
    r"mlx-vlm/llava_next: an image": "LLaVA-NeXT with an image. mlx-vlm lays out the image's tokens in its own way",
    r"mlx-vlm/mistral3: vision_config.hidden_act left out": (
        "Pixtral's tower with `hidden_act: gelu`, which is transformers' default. mlx-vlm always takes SiLU"
    ),
}


def _differences(results: Results) -> dict[str, float | str]:
    return {f"{case}: {name}": gap for case, found in results.items() for name, gap in found.get("differs", {}).items()}


def unexplained(results: Results) -> list[str]:
    """The differences that are neither respelt, refused nor known."""
    return [name for name in _differences(results) if not re.fullmatch("|".join(KNOWN_DIFFERENCES), name)]


def _known_rows(results: Results) -> str:
    lines = []
    for pattern, text in KNOWN_DIFFERENCES.items():
        gaps = [gap for name, gap in _differences(results).items() if re.fullmatch(pattern, name)]
        sizes = sorted(gap for gap in gaps if isinstance(gap, float))
        ends = dict.fromkeys(f"{size:.0%}" for size in (*sizes[:1], *sizes[-1:]))
        if gaps:
            lines.append(f"| {text} | {len(gaps)} | {' to '.join(ends) or 'Not comparable'} |")
    return "\n".join(lines)


def logits_section(results: Results) -> str:
    def having(key: str) -> list[str]:
        return [case for case, found in results.items() if key in found]

    def total(key: str) -> int:
        return sum(found.get(key, 0) for found in results.values())

    refused = sum(len(found.get("refused", [])) for found in results.values())
    needless = sum(len(found.get("needless", {})) for found in results.values())
    at_defaults = [case for case, found in results.items() if "defaults" in found.get("differs", {})]
    return f"""## Logits against transformers

transformers builds a tiny float32 model of each architecture that both sides have, and saves it. convlib converts it,
the real loader reads a prompt of 48 tokens, and the logits at every position are compared. They *agree* if the root
mean square of the difference is within 0.3% of that of the logits. Vision models get a small image too, as pixel
values.

| At transformers' defaults | mlx-lm | mlx-vlm | Distinct architectures |
|---|---|---|---|
{row("Agree", having("agrees"))}
{row("Of those, agree with an image too", having("image"))}
{row("Differ", at_defaults)}
{row("Refused", having("refused at its defaults"))}
{row("Untried, since transformers ran no tiny model", having("untried"))}

For each that agrees, one setting after another is moved off its default or left out: every kind of rope, sliding
windows shorter than the prompt, types of layer, activations, biases, epsilons, softcapping, multipliers, routing and
tying. A single move goes through [the respelling](mlx.md#what-the-loader-would-misread) and the real loader. The
defaults, the image, tying, and the agreeing moves taken together go through a whole conversion.

| Cases | Count |
|---|---|
| Agree | {total("agrees"):,} |
| Agree, but the move hardly changes transformers' logits | {total("idle"):,} |
| Agree within the shorter context that the output declares | {total("capped"):,} |
| Refused, where the loader would differ or fails | {refused:,} |
| Refused, though this tiny model would agree | {needless:,} |
| Differ, as listed below | {len(_differences(results)):,} |

The test suite runs 20 of the most used architectures, six of them with an image, with a part of the moves. Nothing here
tries audio, video, an image processor, or the steps of generation that follow the prompt.

### Differences that remain

These models convert. No spelling of the config is known that mends them, and upstream's converters write the same
tensors. The sweep's weights are random and its settings exaggerated, so the sizes show that a difference is there, not
what it costs a trained model.

| Where | Cases | Difference |
|---|---|---|
{_known_rows(results)}

### Agree at their defaults

{listed(having("agrees"))}

With an image too:

{listed(having("image"))}

### Refused at their defaults

Most of these loaders read only the names or keys of the model's first publication, and not those that transformers
saves. `glm4v`, `glm4v_moe`, `idefics2` and `mistral_large4` are 21% to 64% off with an image, and `mllama` is 100% off
without one; `inexact` converts these five. `benchmarks/sweep/logits.json` has each reason.

{listed(having("refused at its defaults"))}

### Not run by transformers

{listed(having("untried"))}"""
