"""The `safetensors` target: the model merged, cast or resharded, in the layout that transformers loads."""

from convlib.artifact import Plan, json_artifact
from convlib.formats.shards import INDEX, sharded
from convlib.model import Model
from convlib.model.config import with_classic_rope, with_dtype
from convlib.sources.layouts import hugging_face_layout
from convlib.tasks.side_files import side_files
from convlib.tasks.target import Options, Target
from convlib.tensor.cast import cast_floats
from convlib.tensor.dtypes import SHORT_NAMES


class Safetensors(Target):
    def plan(self, model: Model, options: Options) -> Plan:
        restored = hugging_face_layout(model)
        tensors, config = dict(restored.tensors), with_classic_rope(restored.config)
        if options.dtype:
            dtype = SHORT_NAMES[options.dtype]
            tensors = cast_floats(tensors, dtype)
            config = with_dtype(config, dtype)
        totals = {"total_parameters": sum(tensor.size for tensor in tensors.values())}
        # Without a config, weights that MLX saved keep their layout, and must go on saying so.
        metadata = {"format": str(restored.metadata.get("format", "pt"))}
        # The card of a quantized or MLX model would be false beside these weights.
        outdated = ["README.md"] if model.packed or restored is not model else []
        artifacts = [*sharded(tensors, options.shard_size, metadata, totals), *side_files(model, *outdated)]
        if model.config:
            artifacts.append(json_artifact("config.json", config, last=True))
        return Plan(
            artifacts,
            provenance={"dtype": options.dtype},
            notes=restored.notes[len(model.notes) :],
            claims=("model*.safetensors", INDEX),
        )
