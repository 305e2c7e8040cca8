"""Run a sweep, a forked process for each architecture, and write docs/architectures.md from the results."""

import argparse
import contextlib
import gc
import io
import json
import logging
import multiprocessing
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.sweep.logits import Findings, compare
from benchmarks.sweep.logits_report import unexplained
from benchmarks.sweep.reference import Reference, tiny_config
from benchmarks.sweep.report import page
from benchmarks.sweep.trial import Outcome, trial

RESULTS = {"bytes": Path(__file__).with_name("results.json"), "logits": Path(__file__).with_name("logits.json")}
PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
TIME_LIMIT = 600

Trial = Callable[[str, str, Path], Any]


def cases() -> list[str]:
    """`LOADER/ARCHITECTURE`. mlx-vlm's copies of mlx-lm's text models are left out, since convlib takes mlx-lm's."""
    lm, vlm = (import_module(f"{package}.utils") for package in ("mlx_lm", "mlx_vlm"))
    lm_folder, vlm_folder = (Path(str(utils.__file__)).with_name("models") for utils in (lm, vlm))
    text = {file.stem for file in lm_folder.glob("*.py") if re.search(r"^class Model\b", file.read_text(), re.M)}
    text |= {"mistral", "minimax_m2", "falcon_mamba"} & lm.MODEL_REMAPPING.keys()
    packages = {file.parent.name: file for file in vlm_folder.glob("*/__init__.py")}
    copies = {name.lower().replace("-", "_") for name in text}
    media = {name for name, file in packages.items() if name not in copies or file.with_name("vision.py").exists()}
    media |= {name for name, file in packages.items() if "Vision" in file.read_text()}
    return [*(f"mlx-lm/{name}" for name in sorted(text)), *(f"mlx-vlm/{name}" for name in sorted(media))]


def has_logits(case: str) -> bool:
    """Whether transformers has the architecture as a model that predicts tokens."""
    auto = import_module("transformers.models.auto.modeling_auto")
    known = {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    # mlx-vlm's BERT is an encoder.
    return case.split("/")[1] in known - {"bert"}


def _child(function: Trial, case: str, scratch: Path, parent: Connection) -> None:
    loader, architecture = case.split("/")
    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            parent.send(function(architecture, loader, scratch))
        except Exception as error:
            parent.send(error)


def run(function: Trial, case: str) -> Any:
    """What the function returns, or why it did not."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with TemporaryDirectory() as scratch:
        process = context.Process(target=_child, args=(function, case, Path(scratch), theirs))
        process.start()
        theirs.close()
        try:
            result = ours.recv() if ours.poll(TIME_LIMIT) else "out of time"
        except EOFError:
            result = "the process died"
        finally:
            process.kill()
            process.join()
    if isinstance(result, Exception):
        raise result
    return result


def outcome(sweep: str, case: str) -> dict[str, Any]:
    if sweep == "bytes":
        result = run(trial, case)
        return asdict(Outcome("untried", detail=result) if isinstance(result, str) else result)
    result = run(compare, case)
    return (Findings(untried=result) if isinstance(result, str) else result).summary()


def results(sweep: str) -> dict[str, Any]:
    return json.loads(RESULTS[sweep].read_text()) if RESULTS[sweep].exists() else {}


def _warm_up() -> None:
    """Import once what every fork would. MLX must compute nothing here, since its threads do not survive a fork."""
    for module in ("convlib.tasks.api", "convlib.tasks.targets.mlx", "mlx_lm", "mlx_vlm"):
        import_module(module)
    with TemporaryDirectory() as scratch:
        Reference(tiny_config("llama")).save(Path(scratch))
    gc.freeze()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", choices=RESULTS, help="tensors against upstream's, or logits against transformers'")
    parser.add_argument("only", nargs="?", default=".*", help="a regular expression, such as 'mlx-lm/qwen.*'")
    parser.add_argument("--resume", action="store_true", help="skip what has a result already")
    flags = parser.parse_args()
    _warm_up()
    chosen = [
        case for case in cases() if re.fullmatch(flags.only, case) and (flags.sweep == "bytes" or has_logits(case))
    ]
    for case in chosen:
        if flags.resume and case in results(flags.sweep):
            continue
        found = outcome(flags.sweep, case)
        print(case, {key: len(value) if isinstance(value, list) else value for key, value in found.items()}, flush=True)
        updated = results(flags.sweep) | {case: found}
        lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in sorted(updated.items()))
        RESULTS[flags.sweep].write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page(results("bytes"), results("logits")))
    is_different = any(result["verdict"] == "different" for result in results("bytes").values())
    return is_different or bool(unexplained(results("logits")))


if __name__ == "__main__":
    sys.exit(main())
