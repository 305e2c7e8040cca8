import numpy as np
import pytest

from convlib.reports.verify.decoders import packed_decoder
from convlib.tensor.encoding import encode
from convlib.tensor.ggml_encoding import GgmlEncoding
from convlib.tensor.ggml_types import TYPES
from convlib.tensor.stored import constant


def share_of_limit(decoder, blocks, values):
    peaks = np.abs(values).reshape(-1, decoder.group).max(axis=1)
    limit = np.sqrt(np.mean((peaks * decoder.share + decoder.floor) ** 2))
    return np.sqrt(np.mean((decoder.decode([blocks]) - values) ** 2)) / limit


@pytest.mark.parametrize("type", [name for name, row in TYPES.items() if row.encoder])
def test_a_ggml_type_explains_its_own_error_and_not_that_of_other_weights(type):
    random, encoding, shape = np.random.default_rng(0), GgmlEncoding(type), (16, 1024)
    decoder = packed_decoder(encoding, "F32")
    importance = constant(random.lognormal(0, 3, shape[1]).astype(np.float32))
    for drawn in random.standard_t(3, shape), random.standard_normal(shape), random.uniform(-1, 1, shape):
        values = (0.02 * drawn).astype(np.float32)
        blocks = encode(constant(values), encoding, importance)[0].numpy()
        assert share_of_limit(decoder, blocks, values) < 1
    assert share_of_limit(decoder, blocks[::-1].copy(), values) > 1
