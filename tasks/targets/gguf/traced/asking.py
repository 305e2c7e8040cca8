"""Asking the converter's child about a model, once for each config, set of headers, tokenizer and converter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from convlib.errors import ConvlibError
from convlib.model import Model
from convlib.steps import Awaiting, Computation, Output
from convlib.tasks.targets.gguf.traced.programs import program_results
from convlib.tasks.targets.gguf.traced.showing import folder_key, write_folder
from convlib.tensor.base import TILE_ELEMENTS, Tensor
from convlib.tensor.tiling import boxes
from convlib.tracer.checkouts import Checkout
from convlib.tracer.children import ChildFailed, peak_memory, recall_reply, remember_reply, run_child
from convlib.tracer.llama_cpp.messages import Reply, Request
from convlib.tracer.replaying import replay

PACKAGES = ("torch", "transformers")
TIME_LIMIT = 900
# Each round is a trace. Another is needed only when an answer changes what the converter asks next.
MOST_ROUNDS = 12


@dataclass(frozen=True)
class Trace:
    reply: Reply
    outputs: dict[str, Tensor]
    memory: int
    """What this process and the child took, if one ran."""


@dataclass(frozen=True, eq=False, repr=False)
class Look(Computation):
    """The values of single tensors, and whether the two of a pair are equal."""

    questions: Mapping[str, Sequence[Tensor]]

    @property
    def name(self) -> str:
        return "answer-converter"

    @property
    def outputs(self) -> Mapping[str, Output]:
        return {
            key: Output((), "BOOL") if others else Output(first.shape, first.dtype)
            for key, (first, *others) in self.questions.items()
        }

    @property
    def working_bytes(self) -> int:
        return 32 * TILE_ELEMENTS + sum(output.nbytes for output in self.outputs.values())

    def compute(self) -> Mapping[str, np.ndarray]:
        return {
            key: np.array(_are_equal(first, *others)) if others else first.numpy()
            for key, (first, *others) in self.questions.items()
        }


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return all(np.array_equal(first.numpy(box), second.numpy(box)) for box in boxes(first.shape, TILE_ELEMENTS))


@dataclass(frozen=True)
class Asking:
    model: Model
    name: str
    """Of the folder, which a few of the converter's classes go by."""
    checkout: Checkout
    sources: Sequence[Tensor]

    def trace(self, request: Request, rounds: int = 1) -> Trace | Awaiting[Trace]:
        reply, memory = self._reply(request)
        if not reply.questions:
            self._raise_refusal(reply)
        inputs = replay(reply.before.operations, reply.before.outputs, self.sources)
        results = program_results(reply.programs, inputs)
        trace = Trace(reply, replay(reply.after.operations, reply.after.outputs, [*self.sources, *results]), memory)
        if not reply.questions:
            return trace
        if rounds == MOST_ROUNDS:
            raise self._refusal("what it does depends on the values of too many weights")
        look = Look({key: [trace.outputs[name] for name in names] for key, names in reply.questions.items()})

        def again() -> Trace | Awaiting[Trace]:
            answers = {key: look.result(key).tobytes() for key in reply.questions}
            return self.trace(replace(request, answers=request.answers | answers), rounds + 1)

        return Awaiting([look], again, guess=lambda: None if reply.refusal else trace)

    def _reply(self, request: Request) -> tuple[Reply, int]:
        # Environments that share a cache keep their traces apart.
        places = [spec and spec.origin for spec in map(find_spec, (*PACKAGES, "convlib.tracer"))]
        asked = xxh3_128_hexdigest(msgspec.json.encode(request))
        key = (asked, self.name, folder_key(self.model), self.checkout.digest, places)
        if reply := recall_reply(key, Reply):
            return reply, 0
        own = peak_memory()
        text = self._run_child(request)
        reply = msgspec.json.decode(text, type=Reply)
        # Refusals are not remembered: installing a package can mend one.
        if reply.questions or not (reply.refusal or reply.projector_refusal):
            remember_reply(key, text, [*reply.files, str(Path(__file__).with_name("showing.py"))])
        return reply, own + reply.peak_memory

    def _run_child(self, request: Request) -> bytes:
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as scratch:
            folder = Path(scratch, self.name)
            write_folder(self.model, folder)
            placed = replace(request, checkout=str(self.checkout.path), folder=str(folder))
            try:
                return run_child("convlib.tracer.llama_cpp", msgspec.json.encode(placed), TIME_LIMIT)
            except ChildFailed as reason:
                raise ConvlibError(
                    f"llama.cpp's converter stopped while planning ({reason}). "
                    f"Check that `python {self.checkout.path}/convert_hf_to_gguf.py --help` works."
                ) from None

    def _raise_refusal(self, reply: Reply) -> None:
        if reply.refusal:
            raise self._refusal(reply.refusal)
        if reply.projector_refusal:
            raise ConvlibError(
                f"llama.cpp's converter cannot make the projector for images or sound: {reply.projector_refusal}. "
                "Check that the source has its preprocessor_config.json, or set mmproj = false to convert text alone."
            )

    def _refusal(self, reason: str) -> ConvlibError:
        kind = self.model.config.get("model_type") or "model"
        return ConvlibError(
            f"convlib cannot convert this {kind!s:.60} with llama.cpp's converter: {reason}. "
            "Check that the source is complete, or set converter to a newer llama.cpp checkout."
        )
