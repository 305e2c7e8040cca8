"""MANIFEST.json and SHA256SUMS. They hold the sources' digests, so that the weights' own files need not."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convlib.artifact import Artifact, Manifest, json_bytes
from convlib.files import SourceFile
from convlib.model import Model, Origin
from convlib.steps.digest import sha256
from convlib.tensor.base import Tensor


class SourceDigest(NamedTuple):
    origin: Origin
    file: SourceFile
    digits: Tensor


def source_digests(models: Sequence[Model]) -> list[SourceDigest]:
    return [SourceDigest(model.origin, file, sha256(file)) for model in models for file in model.weight_files]


def manifests(
    artifacts: Sequence[Artifact], sources: Mapping[str, Sequence[SourceDigest]], packed_variant: str | None
) -> list[Manifest]:
    """`artifacts` starts with the tokenizer. `sources` holds the digests by role."""
    # The published order: tokenizer, embedding, final norm, layers.
    listed = sorted(artifacts, key=lambda artifact: artifact.path.startswith("layer-"))
    origins = [source.origin for held in sources.values() for source in held]

    def manifest(digests: Mapping[str, str]) -> bytes:
        fields: dict[str, Any] = {
            "format": "kimodo-gguf-manifest-v1",
            "component": "text",
            "files": [{"path": file.path, "bytes": file.size, "sha256": digests[file.path]} for file in listed],
            "source_revisions": {origin.name: origin.revision for origin in origins if origin.revision},
            "source_files": [_described(role, source) for role, held in sources.items() for source in held],
        }
        if packed_variant:
            tokenizer, weights = listed
            fields["variants"] = {packed_variant: {"weights": weights.path, "tokenizer": tokenizer.path}}
            fields["default_variant"] = packed_variant
        return json_bytes(fields, sort_keys=True)

    def sums(digests: Mapping[str, str]) -> bytes:
        return "".join(f"{digests[file.path]}  {file.path}\n" for file in listed).encode()

    # They are published in this order, so a folder with MANIFEST.json is whole.
    return [Manifest("SHA256SUMS", sums), Manifest("MANIFEST.json", manifest)]


def _described(role: str, source: SourceDigest) -> dict[str, Any]:
    digest = source.digits.numpy().tobytes().decode()
    return {
        "role": role,
        "source": source.origin.name,
        "path": source.file.name,
        "bytes": source.file.size,
        "sha256": digest,
    }
