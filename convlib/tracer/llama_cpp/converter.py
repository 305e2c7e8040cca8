"""Answering one request: run the converter's script for the language model and for the projector."""

import logging
import os
import re
import runpy
import sys
from pathlib import Path
from traceback import extract_tb

from msgspec.structs import replace

from convlib.tracer import Refusal
from convlib.tracer.checkouts import SCRIPT
from convlib.tracer.llama_cpp import Untraceable
from convlib.tracer.llama_cpp.adjustments import adjust
from convlib.tracer.llama_cpp.graphs import Stages, sources_under
from convlib.tracer.llama_cpp.isolation import refuse_remote_code
from convlib.tracer.llama_cpp.messages import File, Reply, Request, Written
from convlib.tracer.llama_cpp.reading import show_sources
from convlib.tracer.llama_cpp.recording import Questions, Traced
from convlib.tracer.llama_cpp.repacking import trace_repacking
from convlib.tracer.llama_cpp.writing import Captured, capture_files

OTHER_MEDIA = re.compile(r"vision|visual|audio|projector|\b(vit|vpm)\.")


class Unsupported(Refusal):
    """The converter has no class for the architecture."""


class _Errors(logging.Handler):
    """The script logs why it stops, and then exits."""

    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.last = record.getMessage()


class Converter:
    def __init__(self, script: Path, folder: Path, names: list[str]) -> None:
        self._folder = folder
        self._files = capture_files()
        self._errors = _Errors(logging.ERROR)
        logging.basicConfig(level=logging.ERROR, handlers=[self._errors])
        self._script = runpy.run_path(str(script), run_name="converter")
        adjust(self._script, names)
        trace_repacking(self._script["ModelBase"])

    def run(self, *flags: str) -> Captured:
        output = self._folder.parent / "unwritten.gguf"
        sys.argv = [SCRIPT, str(self._folder), "--no-lazy", "--outfile", str(output), *flags]
        self._files.clear()
        try:
            self._script["main"]()
        except SystemExit as stop:
            if self._errors.last.endswith("is not supported"):
                raise Unsupported(f"it does not know {self._errors.last.split()[1]}") from None
            raise Refusal(f"it stops ({self._errors.last or stop.code})") from None
        except Exception as error:
            raise Refusal(_failure(error).replace(f"{self._folder.parent}/", "")) from None
        if len(self._files) != 1:
            raise Refusal(f"it writes {len(self._files)} files, where convlib expects one")
        metadata, tensors = self._files[0]
        scratch = os.fsencode(self._folder.parent)
        return Captured({key: value for key, value in metadata.items() if scratch not in value[1]}, tensors)


def answer(request: Request) -> Reply:
    refuse_remote_code()
    show_sources(Path(request.folder), request.sources)
    questions = Traced.questions = Questions(request.answers)
    stages = Stages(len(request.sources))
    try:
        reply = _trace(request, stages)
    except (Refusal, Untraceable) as refusal:
        reply = Reply(refusal=str(refusal))
    # A refusal may come of the zeros that stood in for an answer, so the questions go back with it.
    asked = {
        key: [stages.output(node, exact=len(nodes) == 1) for node in nodes] for key, nodes in questions.open.items()
    }
    return replace(reply, before=stages.before, programs=stages.programs, after=stages.after, questions=asked)


def _trace(request: Request, stages: Stages) -> Reply:
    names = [each.name for each in request.sources]
    converter = Converter(Path(request.checkout, SCRIPT), Path(request.folder), names)
    model, projector, refusal = None, None, ""
    unused = set(range(len(request.sources)))
    if request.float_type:
        model = _lowered(converter.run("--outtype", request.float_type, *request.flags), stages)
        unused -= _used(model)
    if request.projector and unused:
        try:
            found = _lowered(converter.run("--outtype", "f16", "--mmproj"), stages)
            if unused & _used(found):
                projector, unused = found, unused - _used(found)
        except Unsupported:
            pass
        except (Refusal, Untraceable) as error:
            # A checkpoint that was saved without its other towers has no projector to miss.
            if any(OTHER_MEDIA.search(request.sources[number].name) for number in unused):
                refusal = str(error)
    unused -= sources_under(Traced.questions.asked)
    return Reply(model=model, projector=projector, projector_refusal=refusal, unused=sorted(unused))


def _lowered(file: Captured, stages: Stages) -> File:
    tensors = {
        name: Written(type, shape, stages.output(node), sorted(sources_under([node])))
        for name, (type, shape, node) in file.tensors.items()
    }
    return File(file.metadata, tensors)


def _used(file: File) -> set[int]:
    return {number for written in file.tensors.values() for number in written.sources}


def _failure(error: Exception) -> str:
    """The error, and the line of the converter that met it, since many of its assertions have no message."""
    frames = [frame for frame in extract_tb(error.__traceback__) if frame.filename.startswith(sys.path[0])]
    place = f" in {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    message = " ".join(str(error).split()) or (frames[-1].line if frames else "")
    if "custom code" in str(error):
        return "it needs code that comes with the model, which convlib never runs"
    return f"it fails{place} ({type(error).__name__}: {message:.300})"
