"""The `mlx` target: the tensors that `mlx_lm.convert` or `mlx_vlm.convert` would write, for any model they load."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta

from convlib.artifact import Artifact, Plan, json_artifact
from convlib.errors import ConvlibError, some
from convlib.formats.shards import INDEX, sharded
from convlib.model import Model
from convlib.model.config import TIED, Config, text_config, with_dtype, with_text_setting
from convlib.model.names import embedding_and_head
from convlib.passes.quantize.mlx import Quantized, QuantizingOptions, quantize, settings_of, variants_by_bits
from convlib.steps import Awaiting, after
from convlib.tasks.side_files import side_files
from convlib.tasks.target import Target
from convlib.tasks.targets.mlx.card import CARD, model_card
from convlib.tasks.targets.mlx.dropped import losses, lost_media
from convlib.tasks.targets.mlx.loading import Loaded, load
from convlib.tasks.targets.mlx.published import as_published
from convlib.tasks.targets.mlx.reading import Reading
from convlib.tasks.targets.mlx.respelling import respell
from convlib.tasks.targets.mlx.tracing import first_loader
from convlib.tensor.dtypes import SHORT_NAMES
from convlib.tensor.encoding import stored_encoding
from convlib.tensor.mlx_encoding import mlx_encoding

USAGE = {
    "mlx-lm": "mlx_lm.generate --model {output} --prompt Hello",
    "mlx-vlm": "mlx_vlm.generate --model {output} --prompt Hello",
}
MXFP4 = mlx_encoding("mxfp4")
Preset = Literal["mixed_2_6", "mixed_3_4", "mixed_3_6", "mixed_4_6", "mixed_3_5", "mixed_3_8", "mixed_4_8"]


class MlxOptions(QuantizingOptions, frozen=True, kw_only=True):
    preset: Annotated[Preset | None, Meta(description="one of the loader's own mixes of bit widths")] = None
    loader: Annotated[
        Literal["mlx-lm", "mlx-vlm"] | None, Meta(description="whose layout to write; mlx-lm drops vision and audio")
    ] = None
    inexact: Annotated[bool, Meta(description="accept a model that the loader runs otherwise than transformers")] = (
        False
    )

    def __post_init__(self) -> None:
        if self.preset and (self.mode not in (None, "affine") or len(self.bits) > 1):
            raise ConvlibError(f"The preset {self.preset} is affine and chooses the bits. Leave out bits and mode.")
        super().__post_init__()

    @property
    def quantizes(self) -> bool:
        return bool(self.preset) or super().quantizes


class Mlx(Target):
    options = MlxOptions

    def variants(self, options: MlxOptions) -> Mapping[str, MlxOptions]:
        return {options.preset: options} if options.preset else variants_by_bits(options)

    def plan(self, model: Model, options: MlxOptions) -> Plan | Awaiting[Plan]:
        if not model.config:
            raise ConvlibError(f"{model.origin.name} has no config.json, which MLX needs. Put it beside the weights.")
        reading = respell(_tied_throughout(model), options.loader or first_loader(model.config))
        loaded = load(
            reading.config,
            as_published(model, reading.loader),
            options.loader,
            dtype=options.dtype,
            encoding=options.encoding,
            preset=options.preset,
        )
        if not options.loader and (media := lost_media(loaded)):
            raise ConvlibError(
                f"{reading.architecture} goes to {loaded.loader}, which drops {some(media, 2)}. "
                f"Set loader = {loaded.loader} to convert the language model alone."
            )
        return after(losses(model, loaded), lambda lost: _plan(model, options, reading, loaded, lost))


def _tied_throughout(model: Model) -> Config:
    """transformers ties by the top level of a multimodal config, and MLX's loaders by the language model's."""
    _, head = embedding_and_head(model.tensors)
    if not head and model.config.get(TIED) is True and text_config(model.config)[TIED] is False:
        return with_text_setting(model.config, TIED, True)
    return model.config


def _plan(model: Model, options: MlxOptions, reading: Reading, loaded: Loaded, lost: list[str]) -> Plan:
    faults = [f"For {reading.architecture}, {loaded.loader} {fault}" for fault in (*reading.faults, *lost)]
    if faults and not options.inexact:
        raise ConvlibError(
            f"{faults[0]}, so it would run another model than transformers does. "
            "Choose another target, or set inexact to accept that."
        )
    notes = [f"{fault}." for fault in dict.fromkeys(faults)] + reading.notes
    if loaded.unused:
        notes.append(f"Left out, since {loaded.loader} does not load them: {some(loaded.unused)}.")
    quantized = _quantized(model, loaded, options)
    usage = USAGE[loaded.loader]
    config = reading.config | _stop_ids(model) if loaded.loader == "mlx-lm" else reading.config
    totals = {"total_parameters": sum(tensor.size for tensor in loaded.tensors.values())}
    artifacts = [
        *sharded(quantized.tensors, options.shard_size, {"format": "mlx"}, totals),
        *side_files(model, CARD),
        Artifact(CARD, [model_card(model, _recipe(options), quantized.encodings, usage)]),
        json_artifact("config.json", _config(config, options, loaded, quantized), last=True),
    ]
    return Plan(
        artifacts,
        provenance=_provenance(model, options, loaded, quantized),
        notes=[*notes, *quantized.notes],
        usage=usage,
        claims=("*.safetensors", INDEX),
    )


def _quantized(model: Model, loaded: Loaded, options: MlxOptions) -> Quantized:
    # gpt-oss's experts were trained in MXFP4. Any other encoding would only lose, and mlx-lm keeps them too.
    weights = {path: loaded.tensors[f"{path}.weight"] for path in loaded.modules}
    held = [path for path, weight in weights.items() if len(weight.shape) == 3 and stored_encoding(weight) == MXFP4]
    default = settings_of(MXFP4)
    modules = loaded.modules | dict.fromkeys(held, default)
    quantized = quantize(model, loaded.tensors, modules, options, default if held else None)
    if options.encoding != MXFP4 and (kept := [path for path in held if quantized.encodings.get(path) == MXFP4]):
        quantized.notes.append(f"Kept in the source's MXFP4, unless a rule says otherwise: {some(kept, 3)}.")
    if unusual := [path for path in loaded.unusual if path in quantized.encodings]:
        raise ConvlibError(
            f"{model.config['model_type']} quantizes {some(unusual, 3)} in a way of its own, which convlib does not "
            f"follow. Add a rule such as {unusual[0].rpartition('.')[2]}=keep."
        )
    return quantized


def _stop_ids(model: Model) -> dict[str, Any]:
    """mlx_lm.convert moves these into config.json, for programs that read no other file."""
    file = model.files.get("generation_config.json")
    # It passes over a file that does not parse, too.
    with suppress(ConvlibError):
        if file and (ids := file.read_json().get("eos_token_id")):
            return {"eos_token_id": ids}
    return {}


def _config(config: dict[str, Any], options: MlxOptions, loaded: Loaded, quantized: Quantized) -> dict[str, Any]:
    config = config | quantized.config
    config.pop("_name_or_path", None)
    if options.dtype:
        config = with_dtype(config, SHORT_NAMES[options.dtype])
    if isinstance(config.get("vision_config"), dict):
        if loaded.loader == "mlx-lm" and not any("vision" in name for name in loaded.tensors):
            del config["vision_config"]
        # MetaEncoder's published conversions say so. mlx-vlm goes by the scales, and some configs refuse the key.
        elif config["model_type"] == "muse_glimmer" and quantized.encodings and _vision_is_kept(loaded, quantized):
            config["vision_config"] = config["vision_config"] | {"skip_vision": True}
    return config


def _vision_is_kept(loaded: Loaded, quantized: Quantized) -> bool:
    return loaded.loader == "mlx-vlm" and not any("vision" in path for path in quantized.encodings)


def _recipe(options: MlxOptions) -> dict[str, Any]:
    keys = {
        "target": "mlx",
        **(settings_of(options.encoding) if options.quantizes else {}),
        **{key: getattr(options, key) for key in ("preset", "fit", "dtype", "loader", "inexact")},
        "rules": [str(rule) for rule in options.rules],
        "imatrix": options.imatrix and options.imatrix.name,
    }
    return {key: value for key, value in keys.items() if value}


def _provenance(model: Model, options: MlxOptions, loaded: Loaded, quantized: Quantized) -> dict[str, Any]:
    asked = settings_of(options.encoding)
    types = sorted({tensor.dtype for name, tensor in loaded.tensors.items() if "vision" in name})
    unchanged = set(types) <= {tensor.dtype for name, tensor in model.tensors.items() if "vis" in name}
    vision = f"{'unchanged' if unchanged else 'cast to'} {' and '.join(types)}"
    return {
        "source": model.origin.name,
        "revision": model.origin.revision,
        **(asked if options.quantizes else dict.fromkeys(asked)),
        **({"vision": vision if _vision_is_kept(loaded, quantized) else "quantized"} if types else {}),
        "source_tensors": len(model.tensors),
        "quantized_modules": len(quantized.encodings),
        "weight_bytes": sum(tensor.nbytes for tensor in quantized.tensors.values()),
        "mlx": loaded.mlx_version,
        "loader": loaded.loader,
    }
