"""The child process that runs llama.cpp's converter, unedited, on tensors that have shapes and no storage.

Nothing else of convlib imports torch. The parent imports only `messages`, which says what the two send each other.
"""


class Untraceable(BaseException):
    """What the converter does that cannot be recorded. Not an Exception, so that none of its fallbacks swallows it."""
