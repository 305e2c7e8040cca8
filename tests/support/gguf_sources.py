"""Small GGUF files to convert from."""

import numpy as np

from convlib.files import LocalFile
from convlib.formats.gguf import file_parts, plain, read_header
from convlib.tasks import convert
from convlib.tensor.stored import constant
from tests.support.adapters import load_pretrained, logits
from tests.support.llama_cpp import only_file
from tests.support.models import make_llama

# Wide enough for blocks of 256.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


def to_gguf(source, output, **keys):
    convert(source, "gguf", output=output, **keys)
    return only_file(output)


def llama_gguf(folder, quant="BF16", **changes):
    """Writes the model to `folder/Tiny`, and returns its GGUF."""
    make_llama(folder / "Tiny", **WIDE | changes)
    return to_gguf(folder / "Tiny", folder / quant, quant=quant)


def header_of(path):
    return read_header(LocalFile.open(path))


def edited(path, output, keys=None, tensors=None):
    """A copy with other keys, and other tensors given as arrays. None removes one."""
    header = header_of(path)
    given = {name: None if array is None else plain(constant(array)) for name, array in (tensors or {}).items()}
    metadata = {key: value for key, value in (header.metadata | (keys or {})).items() if value is not None}
    held = {name: tensor for name, tensor in (header.tensors | given).items() if tensor is not None}
    parts = file_parts(metadata, held)
    output.write_bytes(b"".join(part if isinstance(part, bytes) else part.tensor.numpy().tobytes() for part in parts))
    return output


def decoded(path):
    """Each tensor's values, by gguf-py."""
    import gguf

    tensors = gguf.GGUFReader(path).tensors
    return {it.name: np.array(gguf.dequantize(it.data, it.tensor_type), np.float32) for it in tensors}


def restored_logits(folder, ids):
    model = load_pretrained(folder)
    model.set_attn_implementation("eager")
    return logits(model, ids)
