"""MANIFEST.json and SHA256SUMS. They hold the sources' digests, so that the weights' own files need not."""

from collections.abc import Mapping, Sequence
from typing import Any

from convlib.artifact import Artifact, Manifest, json_bytes
from convlib.model import Model


def manifests(
    artifacts: Sequence[Artifact], sources: Mapping[str, Sequence[Model]], packed_variant: str | None
) -> list[Manifest]:
    """`artifacts` starts with the tokenizer. `sources` holds the models by role."""
    # The published order: tokenizer, embedding, final norm, layers.
    listed = sorted(artifacts, key=lambda artifact: artifact.path.startswith("layer-"))
    models = [(role, model) for role, held in sources.items() for model in held]

    def manifest(digests: Mapping[str, str]) -> bytes:
        fields: dict[str, Any] = {
            "format": "kimodo-gguf-manifest-v1",
            "component": "text",
            "files": [{"path": file.path, "bytes": file.size, "sha256": digests[file.path]} for file in listed],
            "source_revisions": {m.origin.name: m.origin.revision for _, m in models if m.origin.revision},
            "source_files": [
                {"role": role, "source": m.origin.name, "path": file.name, "bytes": file.size, "sha256": file.sha256()}
                for role, m in models
                for file in m.weight_files
            ],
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
