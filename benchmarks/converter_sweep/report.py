"""The results file, and the part of the page that is made from it."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from benchmarks.converter_sweep.trial import Outcome

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "gguf-architectures.md"
HEADING = "## Results\n"

Results = dict[str, Outcome]


def read_results(path: Path) -> Results:
    return {case: Outcome(**fields) for case, fields in json.loads(path.read_text()).items()} if path.exists() else {}


def write_results(path: Path, results: Results) -> None:
    lines = (f"{json.dumps(case)}: {json.dumps(asdict(results[case]))}" for case in sorted(results))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def with_results(page: str, results: Results) -> str:
    """The page, with its last section written anew."""
    equal = {case: outcome for case, outcome in sorted(results.items()) if outcome.verdict == "equal"}
    architectures = Counter(outcome.architecture for outcome in equal.values() if outcome.architecture)
    projectors = Counter(outcome.projector for outcome in equal.values() if outcome.projector)
    verdicts = Counter(outcome.verdict for outcome in results.values())
    lines = [
        "| Result | Classes |\n|---|---|",
        f"| Equal text models | {architectures.total()}, in {len(architectures)} of llama.cpp's architectures |",
        f"| Of those, with layers for multi-token prediction (MTP) | {sum(it.has_mtp for it in equal.values())} |",
        f"| Equal projectors | {projectors.total()}, of {len(projectors)} kinds |",
        *(f"| {verdict.capitalize()} | {verdicts[verdict]} |" for verdict in ("different", "refused", "untried")),
        "\n### Equal\n\n| Class in `architectures` | Architecture in llama.cpp | Projector |\n|---|---|---|",
    ]
    for case, outcome in equal.items():
        mtp = ", with MTP" if outcome.has_mtp else ""
        lines.append(f"| `{case}` | {outcome.architecture}{mtp} | {outcome.projector} |")
    for verdict in ("different", "refused", "untried"):
        if verdicts[verdict]:
            names = ", ".join(f"`{case}`" for case in sorted(results) if results[case].verdict == verdict)
            lines.append(f"\n### {verdict.capitalize()}\n\n{names}.")
    return page.partition(HEADING)[0] + HEADING + "\n" + "\n".join(lines) + "\n"
