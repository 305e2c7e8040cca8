"""Run the sweep, a forked process for each architecture, and write docs/architectures.md from the results."""

import argparse
import contextlib
import io
import json
import logging
import multiprocessing
import re
import sys
import warnings
from dataclasses import asdict
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.sweep.report import page
from benchmarks.sweep.trial import Outcome, trial

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
TIME_LIMIT = 180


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


def _child(case: str, scratch: Path, parent: Connection) -> None:
    loader, architecture = case.split("/")
    logging.disable()
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        try:
            parent.send(trial(architecture, loader, scratch))
        except Exception as error:
            parent.send(Outcome("different", detail=f"convlib crashed: {error!r:.200}"))


def run(case: str) -> Outcome:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    with TemporaryDirectory() as scratch:
        process = context.Process(target=_child, args=(case, Path(scratch), theirs))
        process.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(TIME_LIMIT) else Outcome("untried", detail="out of time")
        except EOFError:
            return Outcome("untried", detail="the process died")
        finally:
            process.kill()
            process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression, such as 'mlx-lm/qwen.*'")
    parser.add_argument("--resume", action="store_true", help="skip what is equal in Hugging Face's layout already")
    flags = parser.parse_args()
    # Loaded once here, and shared by every fork.
    for module in ("transformers.models.llama.modeling_llama", "convlib.tasks.api"):
        import_module(module)
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for case in cases():
        settled = results.get(case) == asdict(Outcome("equal", "transformers"))
        if re.fullmatch(flags.only or ".*", case) and not (flags.resume and settled):
            outcome = run(case)
            print(case, outcome.verdict, outcome.layout, outcome.detail, flush=True)
            results = (json.loads(RESULTS.read_text()) if RESULTS.exists() else {}) | {case: asdict(outcome)}
            lines = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in sorted(results.items()))
            RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page(results))
    return any(result["verdict"] == "different" for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
