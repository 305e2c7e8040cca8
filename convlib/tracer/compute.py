"""A process that runs one traced program. In: a line of JSON, then each source's bytes. Out: the result's bytes."""

import json
import sys
from base64 import b64decode
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx


def mlx_type(name: str) -> mx.Dtype:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def main() -> None:
    mx.set_default_device(mx.Device(mx.cpu))
    mx.set_cache_limit(0)
    program, sources = json.loads(sys.stdin.buffer.readline())
    arrays = [
        mx.array(memoryview(sys.stdin.buffer.read(size))).view(mlx_type(dtype)).reshape(shape)  # type: ignore[arg-type]
        for shape, dtype, size in sources
    ]
    with TemporaryDirectory() as folder:
        file = Path(folder, "program.mlxfn")
        file.write_bytes(b64decode(program))
        function: Any = mx.import_function(str(file))
        (result,) = function(arrays)
        sys.stdout.buffer.write(memoryview(mx.contiguous(result).reshape(-1).view(mx.uint8)))  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
