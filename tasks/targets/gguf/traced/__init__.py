"""Any architecture that llama.cpp's converter knows: the files that it would write, as lazy tensors and keys."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from convlib.artifact import Artifact, Plan, Slot
from convlib.engine.memory import DEFAULT_MEMORY, MIB
from convlib.errors import ConvlibError, some
from convlib.formats.gguf import TYPES, GgufTensor, Value, file_parts, plain
from convlib.model import Model
from convlib.model.config import TIED, text_config
from convlib.model.names import embedding_and_head, in_other_tower
from convlib.model.tying import is_tied, predicts_tokens
from convlib.passes.quantize.ggml import commonest_dtype, typed
from convlib.passes.quantize.ggml_roles import OUTPUT
from convlib.passes.tying import head_differs
from convlib.steps import Awaiting, after
from convlib.tasks.targets.gguf.pooling import MODULES, pooling_keys
from convlib.tasks.targets.gguf.requantizing import Contents
from convlib.tasks.targets.gguf.settings import unsupported
from convlib.tasks.targets.gguf.splits import safe_name
from convlib.tasks.targets.gguf.traced.asking import PACKAGES, Asking, Trace
from convlib.tasks.targets.gguf.traced.corrections import context_within_window, corrected, file_keys
from convlib.tasks.targets.gguf.traced.showing import shown_tensors
from convlib.tensor.base import Tensor
from convlib.tensor.dtypes import FLOATS
from convlib.tracer.checkouts import Checkout, open_checkout
from convlib.tracer.llama_cpp.messages import WEIGHTS, File, Request, Source

PIP = "`pip install '.[llama-cpp]'` in convlib's folder"
INSTALL = f"{PIP}, and `convlib setup llama.cpp`"
# Measured with torch 2.13 and transformers 5, and rounded up.
IMPORTS_BYTES = 360 * MIB
TENSOR_BYTES = 4 << 10
TOKEN_BYTES = 1 << 10
TOKENIZER_GROWTH = 13


@dataclass(frozen=True)
class Converted:
    model: Contents | None
    projector: list[bytes | Slot] | None
    float_type: str
    unused: list[str]
    converter: str
    """The digest of its code."""
    memory: int
    """What tracing took, if it was done in this run."""
    notes: tuple[str, ...] = ()


def find_converter(named: Path | None) -> Checkout | None:
    """None if the converter, or what it needs, is not there and none is named."""
    from convlib.tasks.setup import pinned_converter

    missing = [package for package in PACKAGES if not find_spec(package)]
    if named and missing:
        raise ConvlibError(f"llama.cpp's converter needs {some(missing)}. Run {PIP}.")
    path = named or pinned_converter()
    return open_checkout(path) if path and not missing else None


def tracing_memory(model: Model, *, text: bool) -> int:
    """An estimate for both processes. Most of it is torch, and the tokenizer as transformers loads it."""
    tokens = text_config(model.config).get("vocab_size")
    by_count = TOKEN_BYTES * tokens if isinstance(tokens, int) else 0
    by_size = TOKENIZER_GROWTH * model.files["tokenizer.json"].size if "tokenizer.json" in model.files else 0
    return IMPORTS_BYTES + TENSOR_BYTES * len(model.tensors) + (max(by_count, by_size) if text else 0)


def convert(
    model: Model, name: str, checkout: Checkout, *, text: bool = True, projector: bool = True
) -> Converted | Awaiting[Converted]:
    """`name` becomes `general.name`. The language model keeps the source's float type, and a projector is F16."""
    if model.config.get("architectures") == ["DistilBertForSequenceClassification"]:
        raise unsupported("DistilBERT's classifier has a ReLU")
    shown = shown_tensors(model)
    float_type = commonest_dtype(model.tensors)
    sources = [Source(file, name, tensor.dtype, tensor.shape) for (file, name), tensor in shown.items()]
    flags = ["--sentence-transformers-dense-modules"] if MODULES in model.files else []
    request = Request(sources, float_type.lower() if text else None, projector, flags)
    asking = Asking(model, safe_name(name), checkout, list(shown.values()))
    return after(asking.trace(request), partial(_converted, asking, name, list(shown), float_type))


def completed(plan: Plan, converted: Converted, name: str) -> Plan:
    """The plan of the language model's file, with the projector beside it."""
    notes = list(plan.notes)
    if converted.unused:
        notes.append(f"Left out, as llama.cpp's converter has no use for them: {_by_module(converted.unused)}.")
    if converted.model and scores_by_token_types(converted.model):
        notes.append("llama.cpp gives a passage the token type of the query, so its scores differ from transformers'.")
    notes += converted.notes
    if converted.memory > DEFAULT_MEMORY:
        notes.append(f"Tracing the converter took {converted.memory // MIB:,} MiB. Later builds use the same trace.")
    plan = replace(plan, notes=notes, provenance={**plan.provenance, "converter": converted.converter})
    if not converted.projector:
        return plan
    path = f"mmproj-{safe_name(name)}-F16.gguf"
    return replace(
        plan,
        artifacts=[*plan.artifacts, Artifact(path, converted.projector)],
        usage=f"{plan.usage} --mmproj {{output}}/{shlex.quote(path)}",
    )


def scores_by_token_types(contents: Contents) -> bool:
    types = contents.tensors.get("token_types.weight")
    return "cls.weight" in contents.tensors and types is not None and math.prod(types.shape[:-1]) > 1


def _by_module(names: list[str]) -> str:
    """A tower has hundreds of tensors, so those under one numbered list are named together."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\.[0-9]+\..*", ".*", name)].append(name)
    labels = (f"{pattern} ({len(members):,})" if members[1:] else members[0] for pattern, members in groups.items())
    return some(labels, 12)


def _converted(
    asking: Asking, name: str, places: list[tuple[str, str]], float_type: str, trace: Trace
) -> Converted | Awaiting[Converted]:
    model, reply, digest = asking.model, trace.reply, asking.checkout.digest
    unused = [places[number] for number in reply.unused]
    names = [tensor if file == WEIGHTS else f"{file}:{tensor}" for file, tensor in unused]
    projector = None
    if reply.projector:
        tensors = _tensors(reply.projector, trace.outputs)
        projector = file_parts(file_keys(reply.projector, name), tensors, lambda _: "mmproj")
    if not reply.model:
        return Converted(None, projector, float_type, list(filter(in_other_tower, names)), digest, trace.memory)
    keys = corrected(file_keys(reply.model, name), model)
    written = {file.rpartition("/")[0] for file, _ in places} - {file.rpartition("/")[0] for file, _ in unused}
    architecture = keys["general.architecture"].decode()
    keys |= pooling_keys(model.files, architecture, written)
    capped = context_within_window(keys, model.config)
    keys |= {f"{architecture}.{key}": value for key, value in capped.keys.items()}
    contents = _contents(reply.model, keys, trace.outputs, places)
    converted = Converted(contents, projector, float_type, names, digest, trace.memory, capped.notes)
    return after(_check_head(model, contents, names), lambda _: converted)


def _tensors(file: File, outputs: Mapping[str, Tensor]) -> dict[str, GgufTensor]:
    tensors = {}
    for name, written in file.tensors.items():
        values = outputs[written.output]
        if written.type not in TYPES:
            raise ConvlibError(f"llama.cpp's converter makes {name} {written.type}, a type that convlib does not know.")
        if values.dtype == "U8":
            tensors[name] = GgufTensor(written.type, written.shape, values)
        else:
            tensors[name] = typed(values, written.type) if values.dtype in FLOATS else plain(values)
    return tensors


def _contents(
    file: File, keys: dict[str, Value], outputs: Mapping[str, Tensor], places: list[tuple[str, str]]
) -> Contents:
    """A weight that the converter quantizes by itself is encoded from its floats, if a preset gives it another type."""
    unencoded, source_names = {}, {}
    for name, written in file.tensors.items():
        source_names[name] = [places[number][1] for number in written.sources]
        if written.type not in FLOATS and outputs[written.output].dtype in FLOATS:
            unencoded[name] = outputs[written.output]
    return Contents(keys, _tensors(file, outputs), unencoded, source_names)


def _check_head(model: Model, contents: Contents, unused: list[str]) -> Awaiting[None] | None:
    """Where a file has no head, llama.cpp takes the embedding for one."""
    embedding, head = embedding_and_head(model.tensors)
    if OUTPUT in contents.tensors or not embedding or text_config(model.config).get(TIED) is not False:
        return None
    if not head and predicts_tokens(model) and not is_tied(model) and model.config.get("architectures"):
        raise ConvlibError(
            f"The weights lack a head, and {TIED} in config.json is false. Check that both are complete."
        )

    def refuse(differs: bool) -> None:
        if differs:
            raise ConvlibError(
                f"{head} differs from the embedding, and llama.cpp's converter drops it for this architecture, so "
                "the model would give other tokens. Choose another target."
            )

    return after(head_differs(model.tensors), refuse) if head in unused and predicts_tokens(model) else None
