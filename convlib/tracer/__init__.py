"""The child process that asks mlx-lm or mlx-vlm how it would load a checkpoint.

It runs their own loader on unevaluated arrays, and so never sees a weight. A request arrives as JSON on standard input
and the answer leaves on standard output. It patches its process freely, and imports nothing else of convlib.
"""


class Refusal(Exception):
    """Why the checkpoint cannot be converted, as the rest of a sentence that names the loader and architecture."""
