"""Running llama.cpp's programs, and summarising GGUF files."""

import json
import re
import subprocess

import gguf
import numpy as np
from xxhash import xxh3_128

from convlib.files import LocalFile
from convlib.formats.gguf import read_header
from tests.support.oracles import need_llama

SHORTEST_CONTEXT = 256
"""llama.cpp rounds a context up to a multiple of this."""
EXACT = ("-t", "1", "-c", "512", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--no-escape")


def run(program, *arguments, text=""):
    def once():
        done = subprocess.run([need_llama(program), *map(str, arguments)], input=text.encode(), capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
        return done.stdout.decode(errors="replace")

    # llama-embedding prints from a thread that it does not wait for, so on a busy machine its output may be cut short.
    return max((once() for _ in range(6 if program == "llama-embedding" else 1)), key=len)


def only_file(folder):
    (path,) = folder.glob("*.gguf")
    return path


def tokenize(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "--ids", "--stdin", "--no-escape", "--log-disable", text=text))


def stop_tokens(path):
    done = subprocess.run([need_llama("llama-tokenize"), "-m", path, "-p", "a"], capture_output=True, check=True)
    return {int(id) for id in re.findall(rb"EOG token += (\d+)", done.stderr)}


def last_logits(path, prompt, scratch, *flags):
    """The prompt's ids, and the logits after the last one."""
    run("llama-debug", "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", scratch, *EXACT, *flags)
    stem = f"{scratch}/llamacpp-{path.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def all_logits(path, prompt, scratch, *flags):
    """[position, token], for a prompt that fits the shortest context."""
    results = scratch / "logits.gguf"
    exact = ("-t", 1, "-c", SHORTEST_CONTEXT, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-fit", "off")
    run("llama-results", "-m", path, "-p", prompt, "-o", results, *exact, *flags)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(results).tensors}
    return np.array(tensors["logits"]).reshape(tensors["tokens"].size, -1)


def embedding(path, text, scratch):
    """Pooled as the file says, and normalized."""
    run("llama-debug", "-m", path, "-p", text, "--embedding", "--save-logits", "--logits-output-dir", scratch, *EXACT)
    return np.fromfile(f"{scratch}/llamacpp-{path.stem}-embeddings.bin", np.float32)


def generate(path, prompt, count):
    return run(
        "llama-completion", "-m", path, "-p", prompt, "-n", count, "--temp", 0, "-no-cnv", "--no-display-prompt", *EXACT
    )


def read_gguf(path):
    """Each key's Value, and each tensor's type, shape and digest.

    gguf-py takes seconds for a real vocabulary. The reader used instead is checked against it in tests/formats.
    """
    header = read_header(LocalFile.open(path))
    return header.metadata, {name: (it.type, it.shape, _digest(it.data)) for name, it in header.tensors.items()}


def _digest(stored):
    return stored.file.hash_range(xxh3_128(), stored.offset, stored.offset + stored.nbytes).hexdigest()


def values(path):
    return {key: value.decode() for key, value in read_header(LocalFile.open(path)).metadata.items()}
