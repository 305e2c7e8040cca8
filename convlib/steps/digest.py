"""A whole file's SHA-256, as a tensor that a header can hold."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from convlib.files import CHUNK, SourceFile
from convlib.steps.computation import Computation, Output
from convlib.tensor.base import Tensor
from convlib.tensor.stored import Constant, Stored, file_bytes

DIGITS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Sha256(Computation):
    content: Stored

    @property
    def name(self) -> str:
        return f"sha256:{self.content.name}"

    @property
    def outputs(self) -> Mapping[str, Output]:
        return {"digest": Output((DIGITS,), "U8")}

    @property
    def working_bytes(self) -> int:
        return CHUNK

    def compute(self) -> Mapping[str, np.ndarray]:
        hasher = self.content.file.hash_range(hashlib.sha256(), 0, self.content.nbytes)
        return {"digest": np.frombuffer(hasher.hexdigest().encode(), np.uint8)}


def sha256(file: SourceFile) -> Tensor:
    """The 64 hexadecimal digits."""
    if file.listed_sha256:
        return Constant((DIGITS,), "U8", file.listed_sha256.encode())
    return Sha256(file_bytes(file)).output("digest")
