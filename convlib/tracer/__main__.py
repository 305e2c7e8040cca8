import gc
import json
import os
import sys
from contextlib import redirect_stdout

from convlib.tracer.imports import lighten_imports


def main() -> None:
    gc.disable()
    lighten_imports()
    from convlib.tracer.trace import answer

    with redirect_stdout(sys.stderr):
        reply = answer(json.load(sys.stdin))
    print(json.dumps(reply), flush=True)
    # The parent is waiting, and tearing down a large graph takes as long as tracing it.
    os._exit(0)


if __name__ == "__main__":
    main()
