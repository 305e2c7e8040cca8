"""A process that runs traced programs. In: a line of JSON, then each input's bytes. Out: each result's bytes."""

import json
import os
import sys
from typing import Any

import torch


def main() -> None:
    # A sum that is shared between threads rounds by their number.
    torch.set_num_threads(1)
    for calls, inputs in json.loads(sys.stdin.buffer.readline()):
        result = run(calls, [_read(*each) for each in inputs])
        flat = result.reshape(-1).clone(memory_format=torch.contiguous_format)
        sys.stdout.buffer.write(flat.view(torch.uint8).numpy().data)
    sys.stdout.buffer.flush()
    os._exit(0)


def run(calls: str, inputs: list[torch.Tensor]) -> torch.Tensor:
    results: list[torch.Tensor] = []

    def meant(value: Any) -> Any:
        match value:
            case {"input": int(number)}:
                return inputs[number]
            case {"call": int(number)}:
                return results[number]
            case {"dtype": str(name)}:
                return getattr(torch, name)
            case list():
                return [meant(member) for member in value]
        return value

    for operator, args, kwargs, part in json.loads(calls):
        # Strides here may differ from those that were traced, and not allow a view.
        name, _, overload = ("reshape.default" if operator == "view.default" else operator).partition(".")
        function = getattr(getattr(torch.ops.aten, name), overload)
        result = function(*meant(args), **{key: meant(value) for key, value in kwargs.items()})
        results.append(result if part is None else result[part])
    return results[-1]


def _read(shape: list[int], dtype: str) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype))
    sys.stdin.buffer.readinto(tensor.view(-1).view(torch.uint8).numpy())  # type: ignore[union-attr]
    return tensor


if __name__ == "__main__":
    main()
