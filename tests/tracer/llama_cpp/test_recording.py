"""What is done to traced tensors, once lowered and replayed, gives torch's own bytes."""

import gguf
import msgspec
import numpy as np
import pytest

from convlib.tasks.targets.gguf.traced import programs
from convlib.tensor.cast import cast
from convlib.tensor.dtypes import SHORT_NAMES, numpy_dtype
from convlib.tensor.layout import Transpose
from convlib.tensor.stored import Constant
from convlib.tracer.llama_cpp import Untraceable
from convlib.tracer.llama_cpp.messages import Reply
from convlib.tracer.replaying import replay
from tests.support.oracles import need_module

torch = need_module("torch")

from convlib.tracer.llama_cpp import compute, recording, repacking  # noqa: E402
from convlib.tracer.llama_cpp.graphs import Stages  # noqa: E402
from convlib.tracer.llama_cpp.lowering import type_name  # noqa: E402

SHAPE = (12, 40)


def written_in_parts(a, b):
    whole = a.clone()
    earlier_view = whole.T
    whole[2:5, 1::1][:, :7] += 1.5
    whole[-1] = b[0]
    whole.view(-1)[3:9] *= 2
    return earlier_view


def written_through_pieces(a, b):
    whole = a.clone()
    whole.chunk(3)[1].neg_()
    return whole


TILED = {
    "rope": lambda a, b: a.reshape(2, 2, 3, 40).swapaxes(1, 2).reshape(SHAPE),
    "transposed": lambda a, b: a.T.contiguous()[None].permute(2, 0, 1).squeeze(1),
    "strided": lambda a, b: a[..., 1:-3:2][-2],
    "experts": lambda a, b: torch.stack([a, b.float(), a], dim=1),
    "split": lambda a, b: torch.cat([a.split([3, 9])[1], *b.chunk(5)[::2], a.unbind()[4][None]]),
    "padded": lambda a, b: torch.nn.functional.pad(a, (0, 3, 2, 1)),
    "repeated": lambda a, b: a.repeat(2, 1, 3).repeat_interleave(2, dim=1),
    "rows by index": lambda a, b: a[torch.tensor([5, 6, 0, -1, 0])],
    "columns by index": lambda a, b: a.index_select(1, torch.arange(40).roll(7))[:, [3, 2]],
    "zeros": lambda a, b: torch.cat([a, torch.zeros_like(b), a.new_ones(1, 40), torch.zeros(1, 40)]),
    "plus one": lambda a, b: a + 1,
    "scaled": lambda a, b: -a * 0.3 / 7.1,
    "by a tensor": lambda a, b: (a - b) * b[0] / b[:, :1],
    "widened": lambda a, b: a.float() * torch.linspace(0, 1, 40) + 0.1,
    "rounded twice": lambda a, b: a.float().half().bfloat16(),
    "bits": lambda a, b: a.view(torch.uint8)[:, ::2],
    "written in parts": written_in_parts,
    "written through pieces": written_through_pieces,
}
BY_TORCH = {
    "exp": lambda a, b: -torch.exp(a.float()).reshape(4, -1),
    "mixed": lambda a, b: torch.nn.functional.softplus(a.float().T).view(40, 3, 4) * b.float().abs().sqrt().sum() + 1,
    "inexact sum": lambda a, b: torch.add(a, b, alpha=3) + 0.1,
    "ternary": lambda a, b: (a.float() / a.float().abs().mean()).round().clamp(-1, 1),
    "second result": lambda a, b: a.float().max(dim=1).indices.to(torch.int32),
}


def weights(dtype):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(SHAPE, generator=generator).to(dtype) for _ in range(2)]


def lazy(tensor):
    return Constant(tuple(tensor.shape), SHORT_NAMES[type_name(tensor.dtype)], recording.raw(tensor))


def run_here(tensors, inputs):
    (tensor,) = tensors
    given = [recording.from_raw(array.tobytes(), getattr(torch, array.dtype.name), array.shape) for array in inputs]
    result = recording.raw(compute.run(tensor.calls, given))
    return [np.frombuffer(result, numpy_dtype(tensor.dtype)).reshape(tensor.shape)]


def traced(function, real, answers=None):
    """The function's result as a lazy tensor, and the programs that it needs."""
    recording.Traced.questions = recording.Questions(answers or {})
    stages = Stages(len(real))
    with torch.inference_mode():
        result = function(*(recording.source(number, it.dtype, it.shape) for number, it in enumerate(real)))
        output = stages.output(result.node)
    sent = Reply(before=stages.before, programs=stages.programs, after=stages.after)
    reply, sources = msgspec.json.decode(msgspec.json.encode(sent), type=Reply), [lazy(it) for it in real]
    results = programs.program_results(reply.programs, replay(reply.before.operations, reply.before.outputs, sources))
    return replay(reply.after.operations, reply.after.outputs, [*sources, *results])[output], reply.programs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=type_name)
@pytest.mark.parametrize("name", TILED | BY_TORCH)
def test_gives_torchs_bytes(name, dtype, monkeypatch):
    monkeypatch.setattr(programs, "BATCH_BYTES", 0)
    monkeypatch.setattr(programs, "_run", run_here)
    function = (TILED | BY_TORCH)[name]
    expected = lazy(function(*weights(dtype)))
    tensor, needed = traced(function, weights(dtype))
    assert tensor.shape == expected.shape
    assert cast(tensor, expected.dtype).numpy().tobytes() == expected.data
    assert bool(needed) == (name in BY_TORCH)


def test_a_weight_that_is_only_moved_is_never_widened():
    tensor, _ = traced(lambda a, b: a.float().T, weights(torch.bfloat16))
    assert isinstance(tensor, Transpose)
    assert (tensor.dtype, type(tensor.source)) == ("BF16", Constant)


def test_mxfp4_experts_keep_their_codes_in_ggmls_order():
    def experts(codes, scales):
        buffer = repacking.Stack((2, 3, 34))
        for number in range(2):
            buffer[number] = repacking._repacked(codes[number], scales[number])
        return buffer

    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(0, 256, (2, 3, 32), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 130, (2, 3, 2), dtype=torch.uint8, generator=generator)
    tensor, needed = traced(experts, [codes, scales])
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    nibbles = np.stack([codes.numpy() & 15, codes.numpy() >> 4], axis=-1).reshape(2, 3, 2, 32)
    expected = levels[nibbles] * 2.0 ** (scales.numpy()[..., None] - 127.0)
    assert np.array_equal(gguf.dequantize(tensor.numpy(), gguf.GGMLQuantizationType.MXFP4), expected.reshape(2, 3, 64))
    assert not needed


def test_a_question_is_open_until_it_is_answered():
    def scaled(a, b):
        return a * b[0, 0].item() if torch.equal(a, b) else a

    real = weights(torch.float32)
    answers = {}
    for answer in (b"\1", np.float32(2).tobytes()):
        traced(scaled, real, answers)
        (key,) = recording.Traced.questions.open
        answers[key] = answer
    tensor, _ = traced(scaled, real, answers)
    assert not recording.Traced.questions.open
    assert np.array_equal(tensor.numpy(), 2 * real[0].numpy())


def changed_through_a_transpose(a, b):
    a.T.add_(1)
    return a


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (changed_through_a_transpose, "changes a weight through torch's permute"),
        (lambda a, b: torch.empty(SHAPE).copy_(a), "into a buffer, with torch's copy_"),
        (lambda a, b: a.unsqueeze_(0), "torch's unsqueeze_"),
        (lambda a, b: a.expand(1 << 20, *SHAPE).tolist(), "reads over 32 MiB of weights"),
    ],
)
def test_refuses_by_name(function, message):
    with pytest.raises(Untraceable, match=message):
        traced(function, weights(torch.float32))
