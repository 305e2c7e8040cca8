"""Trying one architecture with one loader."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks.sweep.checkpoints import known_to_transformers, saved_by_transformers, saved_from_mlx
from benchmarks.sweep.compare import SETTINGS, convert_upstream, differences, load_strictly
from convlib.errors import ConvlibError, some
from convlib.tasks import convert


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["equal", "different", "refused", "untried"]
    layout: str = ""
    """Who laid the checkpoint out: transformers or MLX."""
    detail: str = ""


def trial(architecture: str, loader: str, scratch: Path) -> Outcome:
    reasons = []
    for layout in ("transformers", "MLX") if known_to_transformers(architecture) else ("MLX",):
        folder = scratch / layout
        try:
            (saved_from_mlx if layout == "MLX" else saved_by_transformers)(architecture, loader, folder / "source")
            for number, keys in enumerate(SETTINGS):
                convert_upstream(loader, folder / "source", folder / f"theirs-{number}", **keys)
        except (Exception, SystemExit) as error:
            reasons.append(f"{layout}: {one_line(error)}")
        else:
            verdict, detail = _compared(loader, folder)
            return Outcome(verdict, layout, detail or "; ".join(reasons))
    return Outcome("untried", detail="; ".join(reasons))


def _compared(loader: str, folder: Path) -> tuple[Literal["equal", "different", "refused"], str]:
    for number, keys in enumerate(SETTINGS):
        ours, theirs = folder / f"ours-{number}", folder / f"theirs-{number}"
        try:
            convert(folder / "source", output=ours, loader=loader, inexact=True, jobs=1, **keys)
        except ConvlibError as error:
            return "refused", str(error)
        if names := differences(ours, theirs):
            return "different", some(names)
    if (fault := _load_fault(loader, ours)) and not _load_fault(loader, theirs):
        return "different", f"only upstream's output loads: {fault}"
    return "equal", ""


def _load_fault(loader: str, folder: Path) -> str:
    try:
        load_strictly(loader, folder)
    except Exception as error:
        return one_line(error)
    return ""


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
