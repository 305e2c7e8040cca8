"""The metadata of a bundle's files, key for key as kimodo.cpp's own tools write it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from convlib.artifact import Slot
from convlib.formats.gguf import GgufTensor, Value, file_parts, string, u32, u64
from convlib.steps.digest import DIGITS
from convlib.tasks.targets.llm2vec.geometry import Geometry
from convlib.tasks.targets.llm2vec.manifest import SourceDigest

LORA_MERGE = "MNTP W + 2*B@A rounded to BF16; supervised W + 2*B@A evaluated as F32 LoRA branch"
MIXED_RECIPE = "Q4_K base; Q5_K token/Q/K; Q6_K V/FFN-down; BF16 norms; F32 supervised LoRA"
UNIFORM_RECIPE = "uniform selected base matrices; BF16 norms; F32 supervised LoRA"
# Between a key and its text lie the type and the length.
STRING_PREFIX = 4 + 8


@dataclass(frozen=True)
class Headers:
    geometry: Geometry
    quant: str
    embedded: Mapping[str, Sequence[SourceDigest]]
    """The digests that go into each header, by role."""

    def component(self, kind: str, tensors: Mapping[str, GgufTensor]) -> list[bytes | Slot]:
        return self._with_digests(file_parts(self._metadata(kind), tensors))

    def packed(self, tensors: Mapping[str, GgufTensor], pieces: Mapping[str, str]) -> list[bytes | Slot]:
        last = {
            "general.architecture": string("kimodo-llm2vec"),
            "kimodo.component": string("text_encoder"),
            "kimodo.format_version": u32(2),
            "kimodo.layer_count": u32(self.geometry.layers),
        }
        kept = {key: value for key, value in self._metadata("").items() if key not in last}
        return self._with_digests(file_parts(kept | last, tensors, pieces.__getitem__))

    def _metadata(self, kind: str) -> dict[str, Value]:
        metadata = {
            "general.architecture": string("kimodo-llm2vec-layer"),
            "general.alignment": u32(32),
            "kimodo.format_version": u64(1),
            "kimodo.component": string(kind),
            "kimodo.hidden_size": u64(self.geometry.hidden_size),
            "kimodo.heads": u64(self.geometry.heads),
            "kimodo.key_value_heads": u64(self.geometry.key_value_heads),
            "kimodo.rope_theta": u64(round(self.geometry.rope_theta)),
            "kimodo.lora_merge": string(LORA_MERGE),
        }
        for role, digests in self.embedded.items():
            metadata[_digests_key(role)] = _room_for(digests)
        if self.quant != "BF16":
            metadata["kimodo.quantization"] = string(self.quant.lower())
            metadata["kimodo.quantization_recipe"] = string(MIXED_RECIPE if self.quant == "Q4_K_M" else UNIFORM_RECIPE)
            metadata["general.quantization_version"] = u32(2)
        return metadata

    def _with_digests(self, parts: list[bytes | Slot]) -> list[bytes | Slot]:
        """Put each digest in the room that the header has for it."""
        header, *tensors = parts
        assert isinstance(header, bytes)
        filled: list[bytes | Slot] = []
        done = number = 0
        for role, digests in self.embedded.items():
            key = string(_digests_key(role)).data
            at = header.index(key) + len(key) + STRING_PREFIX
            for digest in digests:
                number += 1
                filled += header[done:at], Slot(f"SHA-256 {number} ({role}, {digest.file.name})", digest.digits)
                done = at + DIGITS
                at = done + len(",")
        return [*filled, header[done:], *tensors]


def _digests_key(role: str) -> str:
    return f"kimodo.{role}_sha256"


def _room_for(digests: Sequence[SourceDigest]) -> Value:
    return string(",".join(DIGITS * "0" for _ in digests))
