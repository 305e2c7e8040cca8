"""The metadata of a bundle's files, key for key as kimodo.cpp's own tools write it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import uuid4

import numpy as np
from xxhash import xxh3_64_hexdigest

from convlib.artifact import Slot
from convlib.files import CHUNK, SourceFile
from convlib.formats.gguf import GgufTensor, Value, file_parts, string, u32, u64
from convlib.model import Model
from convlib.tasks.targets.llm2vec.geometry import Geometry
from convlib.tensor.base import Box, Tensor, Tile, cut

LORA_MERGE = "MNTP W + 2*B@A rounded to BF16; supervised W + 2*B@A evaluated as F32 LoRA branch"
MIXED_RECIPE = "Q4_K base; Q5_K token/Q/K; Q6_K V/FFN-down; BF16 norms; F32 supervised LoRA"
UNIFORM_RECIPE = "uniform selected base matrices; BF16 norms; F32 supervised LoRA"
DIGITS = 64
GAP = re.compile(rb"<([0-9]{62})>")


@dataclass(frozen=True, eq=False, repr=False)
class Sha256(Tensor):
    """A file's SHA-256 in hexadecimal. As a tensor, it is taken during the build and not while planning."""

    file: SourceFile

    @cached_property
    def formula(self) -> str:
        # As a leaf, the file would be read again for each header that names it.
        return xxh3_64_hexdigest(f"Sha256 {self.file.identity or uuid4()}".encode())

    def working_bytes(self, box: Box) -> int:
        return CHUNK

    def compute(self, box: Box, inputs: Sequence[Any], tile: Tile) -> np.ndarray:
        return cut(np.frombuffer(self.file.sha256().encode(), np.uint8), box)


@dataclass(frozen=True)
class Headers:
    geometry: Geometry
    quant: str
    embedded: Mapping[str, Sequence[Model]]
    """The sources whose digests go into each header, by role."""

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

    @cached_property
    def _digests(self) -> list[tuple[str, Sha256]]:
        files = ((role, file) for role, models in self.embedded.items() for m in models for file in m.weight_files)
        return [(role, Sha256((DIGITS,), "U8", file)) for role, file in files]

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
        for role in self.embedded:
            gaps = (f"<{number:062d}>" for number, (owner, _) in enumerate(self._digests) if owner == role)
            metadata[f"kimodo.{role}_sha256"] = string(",".join(gaps))
        if self.quant != "BF16":
            metadata["kimodo.quantization"] = string(self.quant.lower())
            metadata["kimodo.quantization_recipe"] = string(MIXED_RECIPE if self.quant == "Q4_K_M" else UNIFORM_RECIPE)
            metadata["general.quantization_version"] = u32(2)
        return metadata

    def _with_digests(self, parts: list[Any]) -> list[bytes | Slot]:
        """Put a slot in each numbered gap of the header."""
        header = GAP.split(parts[0])
        for number, (role, digest) in enumerate(self._digests):
            header[2 * number + 1] = Slot(f"SHA-256 {number + 1} ({role}, {digest.file.name})", digest)
        return [*header, *parts[1:]]
