"""A side file that convlib has changed."""

from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from convlib.files import SourceFile


@dataclass(eq=False)
class EditedFile(SourceFile):
    """Its bytes are in memory."""

    name: str
    content: bytes

    def __post_init__(self) -> None:
        self.size, self.identity = len(self.content), xxh3_64_hexdigest(self.content)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.content[offset : offset + len(buffer)]
