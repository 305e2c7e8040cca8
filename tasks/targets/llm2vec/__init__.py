"""The `llm2vec` target: a Llama text encoder as kimodo.cpp loads it, in one GGUF for each layer or packed into one."""

from collections.abc import Mapping

from msgspec.structs import replace

from convlib.artifact import Artifact, Plan
from convlib.formats.gguf import GgufTensor
from convlib.model import Model
from convlib.passes.adapters.tokenizer import with_adapters_tokenizer
from convlib.sources.layouts import hugging_face_layout
from convlib.sources.location import open_adapter
from convlib.steps.base import producers
from convlib.tasks.target import Target
from convlib.tasks.targets.llm2vec.components import Component, components
from convlib.tasks.targets.llm2vec.geometry import differences, read_geometry
from convlib.tasks.targets.llm2vec.headers import Headers
from convlib.tasks.targets.llm2vec.manifest import manifests, source_digests
from convlib.tasks.targets.llm2vec.options import Llm2VecOptions
from convlib.tasks.targets.llm2vec.tokenizer import tokenizer_file


class Llm2Vec(Target):
    options = Llm2VecOptions

    def variants(self, options: Llm2VecOptions) -> Mapping[str, Llm2VecOptions]:
        return {quant.lower(): replace(options, quant=(quant,)) for quant in options.quant} or {"": options}

    def plan(self, model: Model, options: Llm2VecOptions) -> Plan:
        model = hugging_face_layout(model)
        branch = open_adapter(options.branch_adapter) if options.branch_adapter else None
        tokenizing = with_adapters_tokenizer(model, branch) if branch else model
        quant = options.quant[0] if options.quant else "BF16"
        geometry = read_geometry(model.config)
        bundle = components(model, branch, geometry.layers, quant)
        tokenizer, tokenizer_facts = tokenizer_file(tokenizing)
        sources = {
            "base": source_digests([model]),
            "mntp_adapter": source_digests(model.adapters),
            "supervised_adapter": source_digests([branch] if branch else []),
        }
        digests = [source.digits for held in sources.values() for source in held]
        headers = Headers(geometry, quant, sources if options.provenance == "embedded" else {})
        if options.pack:
            weights = [_packed(bundle.components, headers, quant)]
        else:
            chosen = options.chosen([component.name for component in bundle.components])
            weights = [_single(component, headers) for component in bundle.components if component.name in chosen]
        # The loader needs the tokenizer beside either form, so that is the file whose absence makes it refuse a mix.
        artifacts = [Artifact("tokenizer.gguf", [tokenizer], last=True, sha256=True), *weights]
        return Plan(
            artifacts,
            manifests=manifests(artifacts, sources, quant.lower() if options.pack else None),
            steps=producers(leaf for digits in digests for leaf in digits.leaves),
            provenance={"quant": quant},
            notes=[
                *tokenizing.notes[len(model.notes) :],
                *bundle.notes,
                *differences(geometry, bundle.rank, tokenizer_facts),
            ],
            claims=() if options.pack else ("layer-*.gguf", "embedding.gguf", "final-norm.gguf"),
        )


def _single(component: Component, headers: Headers) -> Artifact:
    return Artifact(f"{component.name}.gguf", headers.component(component.kind, component.tensors), sha256=True)


def _packed(bundle: list[Component], headers: Headers, quant: str) -> Artifact:
    tensors: dict[str, GgufTensor] = {}
    pieces = {}
    for component in bundle:
        prefix = component.name.replace("-", ".") + "." if component.kind == "transformer_layer" else ""
        for name, tensor in component.tensors.items():
            tensors[prefix + name], pieces[prefix + name] = tensor, component.name
    return Artifact(f"Llama-3-Kimodo-{quant}.gguf", headers.packed(tensors, pieces), sha256=True)
