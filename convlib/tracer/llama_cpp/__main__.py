import gc
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import msgspec
from msgspec.structs import replace

from convlib.tracer.children import peak_memory
from convlib.tracer.llama_cpp.isolation import isolate
from convlib.tracer.llama_cpp.messages import Request

# A weight that is written to slice by slice is a chain as long as the slices are many.
RECURSION_LIMIT = 20_000


def main() -> None:
    gc.disable()
    sys.setrecursionlimit(RECURSION_LIMIT)
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    checkout = Path(request.checkout)
    opened = isolate(checkout, Path(request.folder).parent)
    # The converter finds its data by the first entry, and needs the gguf-py that it came with.
    sys.path[:0] = [str(checkout), str(checkout / "gguf-py")]
    with redirect_stdout(sys.stderr):
        from convlib.tracer.llama_cpp.converter import answer

        reply = answer(request)
    reply = replace(reply, files=[*opened, *_code_files()], peak_memory=peak_memory())
    sys.stdout.buffer.write(msgspec.json.encode(reply))
    sys.stdout.buffer.flush()
    # The parent is waiting, and tearing down torch takes half a second.
    os._exit(0)


def _code_files() -> list[str]:
    """An upgrade of a package rewrites its first file too."""
    packages = ("torch", "transformers", "tokenizers", "convlib.model.config")
    names = (name for name in list(sys.modules) if name in packages or name.startswith("convlib.tracer"))
    return [__file__, *(str(sys.modules[name].__file__) for name in names)]


if __name__ == "__main__":
    main()
