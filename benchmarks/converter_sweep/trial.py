"""One case: a checkpoint, what upstream makes of it, and how convlib's files differ."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.converter_sweep.checkpoints import save_checkpoint
from benchmarks.converter_sweep.forks import Failed, forked, run_child
from benchmarks.converter_sweep.upstream import PRESETS, Summary, quantized, run_converter, summary
from convlib.errors import ConvlibError
from convlib.tasks import convert
from convlib.tasks.targets.gguf.architectures import ARCHITECTURES

PROJECTOR = "mmproj"
# Names and labels, which llama.cpp only prints, and the counts of the header.
UNREAD_KEYS = re.compile(r"general\.(name|basename|finetune|organization|version|size_label)|GGUF\.kv_count")
# The converter gives all tokens one score, and convlib scores them by the order of their merges.
CORRECTED_KEYS = {"DeciLMForCausalLM": "tokenizer.ggml.scores"}


@dataclass(frozen=True)
class Oracle:
    converter: Path
    quantize: Path


@dataclass(frozen=True)
class Outcome:
    verdict: str
    """`equal`, `different` or `refused`; or `untried`, if there is no checkpoint that upstream converts."""
    detail: str = ""
    architecture: str = ""
    projector: str = ""
    has_mtp: bool = False


def trial(case: str, oracle: Oracle, work: Path) -> Outcome:
    try:
        expected = expected_files(case, oracle, work)
    except Failed as failure:
        return Outcome("untried", str(failure).replace(str(work), ""))
    try:
        found = forked(built_files, work / "model", oracle.converter)
    except Failed as failure:
        verdict = "refused" if str(failure).startswith(ConvlibError.__name__) else "different"
        return Outcome(verdict, str(failure).replace(str(work), ""))
    if found.keys() != expected.keys():
        return Outcome("different", f"convlib wrote {sorted(found)}")
    if json.loads((work / "model" / "config.json").read_text())["model_type"] in ARCHITECTURES:
        expected = {PROJECTOR: expected[PROJECTOR]}  # Its text model is not traced.
    for file in expected:
        if faults := differences(expected[file], found[file], CORRECTED_KEYS.get(case)):
            return Outcome("different", f"{file}, {len(faults)} in all: {'; '.join(faults[:4])}")
    text, projector = (expected.get(file, {"keys": {}, "tensors": {}}) for file in (PRESETS[0], PROJECTOR))
    return Outcome(
        "equal",
        architecture=_strings(text, "general.architecture"),
        projector=_strings(projector, "projector_type"),
        has_mtp=any(".nextn." in name for name in text["tensors"]),
    )


def _strings(file: Summary, suffix: str) -> str:
    return " + ".join(value.split("'")[1] for key, value in sorted(file["keys"].items()) if key.endswith(suffix))


def differences(expected: Summary, found: Summary, corrected: str | None = None) -> list[str]:
    faults = []
    for part in ("tensors", "keys"):
        for name in sorted(expected[part].keys() | found[part].keys()):
            theirs, ours = expected[part].get(name), found[part].get(name)
            if theirs != ours and name != corrected and not UNREAD_KEYS.fullmatch(name):
                faults.append(f"{name} is {ours}, not {theirs}")
    return faults


def built_files(source: Path, converter: Path) -> dict[str, Summary]:
    """Only the start of convlib's child processes is replaced."""
    with (
        TemporaryDirectory() as output,
        patch("convlib.tasks.targets.gguf.traced.asking.run_child", run_child),
        patch("convlib.tasks.targets.gguf.traced.programs.run_child", run_child),
    ):
        # A fork is as large as its parent, which no small cap allows for.
        convert(
            source,
            "gguf",
            quant=list(PRESETS),
            converter=converter,
            output=f"{output}/{{variant}}",
            jobs=1,
            memory="4G",
        )
        return {_kind(path): summary(path) for path in Path(output).rglob("*.gguf")}


def _kind(path: Path) -> str:
    return PROJECTOR if path.name.startswith(PROJECTOR) else path.stem.rpartition("-")[2]


def expected_files(case: str, oracle: Oracle, work: Path) -> dict[str, Summary]:
    """The summary of upstream's file for each preset, and of its projector. `work` keeps them with the checkpoint."""
    record, source = work / "upstream.json", work / "model"
    if not record.exists():
        shutil.rmtree(work, ignore_errors=True)
        forked(save_checkpoint, case, source)
        with TemporaryDirectory() as scratch:
            record.write_text(json.dumps(_upstream(source, oracle, Path(scratch))))
    return json.loads(record.read_text())


def _upstream(source: Path, oracle: Oracle, scratch: Path) -> dict[str, Summary]:
    text, projector = scratch / "text.gguf", scratch / "mmproj.gguf"
    forked(run_converter, oracle.converter, source, text, "--outtype", "bf16")
    files = {}
    if (source / "preprocessor_config.json").exists():
        forked(run_converter, oracle.converter, source, projector, "--outtype", "f16", "--mmproj")
        files[PROJECTOR] = summary(projector)
    return files | {preset: quantized(oracle.quantize, text, preset) for preset in PRESETS}
