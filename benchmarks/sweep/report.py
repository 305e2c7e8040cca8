"""docs/architectures.md, from the sweep's results."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from benchmarks.sweep.listing import LOADERS, listed, row
from benchmarks.sweep.logits_report import logits_section

Results = Mapping[str, Mapping[str, str]]


def page(results: Results, logits: Mapping[str, Any]) -> str:
    def chosen(verdict: str, layout: str | None = None) -> list[str]:
        return [case for case, r in results.items() if r["verdict"] == verdict and layout in (None, r["layout"])]

    def explained(cases: list[str]) -> str:
        return "\n".join(f"- `{case}`: {results[case]['detail']}" for case in cases) or "None."

    published, own = chosen("equal", "transformers"), chosen("equal", "MLX")
    versions = ", ".join(f"{name} {version(name)}" for name in ("mlx", *LOADERS, "transformers"))
    return f"""# Architectures of the `mlx` target

convlib holds no list of architectures: it [traces the installed loader](mlx.md#how-a-model-is-planned). This page is
written by two sweeps over every architecture, last with {versions}.

```sh
python -m benchmarks.sweep logits                  # against transformers
python -m benchmarks.sweep bytes 'mlx-lm/qwen.*'   # against upstream's converters, for some architectures
```

{logits_section(logits)}

## Tensors against upstream's converters

This sweep makes a tiny checkpoint with random weights for each `model_type`. Upstream's converter and convlib each
convert it twice: to 4 bits, and to 8 bits in groups of 32 with `dtype = "float16"`. *Equal* means that every tensor is
the same bit for bit, the config's `quantization` is the same, and convlib's output loads strictly if upstream's does.
convlib runs with `inexact` here, since upstream refuses no config.

| Result | mlx-lm | mlx-vlm | Distinct architectures |
|---|---|---|---|
{row("Equal, in Hugging Face's layout", published)}
{row("Equal, under MLX's own names", own)}
{row("Different", chosen("different"))}
{row("Refused", chosen("refused"))}
{row("Untried", chosen("untried"))}

### Equal, in Hugging Face's layout

transformers built and saved these checkpoints, but for `gpt_oss`, which is generated in its published MXFP4 form. Where
transformers 5 spells a key or a name differently from published checkpoints, the sweep restores the published spelling.

{listed(published)}

### Equal, under MLX's own names

transformers has no such model, or upstream could not convert the one that it built. The checkpoint was made from MLX's
parameters, with experts unstacked where the loader stacks them. That tests the choice of what to quantize and cast, but
not other renaming that a published checkpoint needs.

{listed(own)}

### Different

{explained(chosen("different"))}

### Refused

Upstream converts these, and convlib stops before it writes anything.

{explained(chosen("refused"))}

### Untried

The sweep found no tiny checkpoint that upstream converts; `benchmarks/sweep/results.json` has each reason. convlib
plans these like any other.

{listed(chosen("untried"))}
"""
