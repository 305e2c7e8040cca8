"""Generated importance matrices, and GGUF files written by gguf-py."""

import struct

import gguf
import numpy as np


def random_sums(shapes, seed=0):
    """Sums of squares and counts for weights of these shapes: [experts, columns] and [experts, 1]."""
    random, entries = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        experts = shape[0] if len(shape) == 3 else 1
        counts = random.integers(3, 900, (experts, 1)).astype(np.float32)
        entries[name] = random.lognormal(0, 2, (experts, shape[-1])).astype(np.float32) * counts, counts
    return entries


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_imatrix(path, entries):
    writer = gguf.GGUFWriter(path, "none")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration.txt"])
    writer.add_uint32("imatrix.chunk_count", 7)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, tensors in entries.items():
        for suffix, tensor in zip(("in_sum2", "counts"), tensors, strict=False):
            writer.add_tensor(f"{name}.{suffix}", tensor)
    finish(writer)
    return path


def save_legacy_imatrix(path, entries, calls=7, footer=True):
    def text(value):
        return struct.pack("<i", len(value)) + value.encode()

    runs = [struct.pack("<i", len(entries))]
    for name, (sums, _) in entries.items():
        runs += text(name), struct.pack("<ii", calls, sums.size), sums.tobytes()
    path.write_bytes(b"".join(runs) + (struct.pack("<i", 7) + text("calibration.txt") if footer else b""))
    return path
