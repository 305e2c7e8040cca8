"""Asking another program what it would do to a checkpoint, in a child process that sees no weight.

A request arrives as JSON on standard input and the answer leaves on standard output. A child patches its process
freely. `children` and `replaying` are the parent's side, and `llama_cpp` asks llama.cpp's converter.

The other modules are the child that asks mlx-lm or mlx-vlm how it would load the checkpoint. It runs their own loader
on unevaluated arrays, and imports nothing else of convlib.
"""


class Refusal(Exception):
    """Why the checkpoint cannot be converted, as the rest of a sentence that names the loader and architecture."""
