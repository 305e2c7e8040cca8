"""Tiny quantized checkpoints, and the models that convlib reads from them."""

import json

import ml_dtypes
import numpy as np

from convlib.passes.decode import unpack
from convlib.sources.location import Location, open_model
from tests.support.models import BF16, llama_config, llama_shapes, random_weights, save_checkpoint, save_tokenizer
from tests.support.oracles import need_module

E4M3 = ml_dtypes.float8_e4m3fn
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def unpacked(folder):
    return unpack(open_model(Location(folder)))


def to_numpy(array):
    """An MLX array, bit for bit."""
    import mlx.core as mx

    return np.array(array.view(mx.uint16)).view(BF16) if array.dtype == mx.bfloat16 else np.array(array)


def same_bits(ours, theirs):
    return (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def mlx_module(name, shape, mode="affine", bits=4, group_size=64, dtype="bfloat16", seed=0):
    """The tensors that MLX stores for a random weight, and what MLX decodes them to."""
    import mlx.core as mx

    weight = mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(getattr(mx, dtype))
    parts = mx.quantize(weight, group_size, bits, mode)
    values = mx.dequantize(*parts, group_size=group_size, bits=bits, mode=mode)
    stored = {
        f"{name}.{part}": to_numpy(array) for part, array in zip(("weight", "scales", "biases"), parts, strict=False)
    }
    return stored, to_numpy(values)


def mlx_convert(source, output, **options):
    need_module("mlx_lm").convert(str(source), str(output), **options)
    return output


def make_fp8_llama(folder, **changes):
    """Write a Llama whose projections are in FP8 blocks, with the scales in the last shard. Return its weights."""
    config = llama_config(torch_dtype="bfloat16", quantization_config=FP8_CONFIG, **changes)
    plain, random = random_weights(llama_shapes(config)), np.random.default_rng(1)
    stored, scales = dict(plain), {}
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        rows, columns = plain[name].shape
        stored[name] = (random.standard_normal((rows, columns)) * 60).astype(E4M3)
        grid = random.uniform(5e-4, 1e-3, (-(-rows // 128), -(-columns // 128))).astype(np.float32)
        scales[f"{name}_scale_inv"] = grid
        plain[name] = (
            stored[name].astype(np.float32) * np.kron(grid, np.ones((128, 128), "f4"))[:rows, :columns]
        ).astype(BF16)
    save_checkpoint(folder, stored | scales, config, shards=3)
    save_tokenizer(folder, config["vocab_size"])
    return plain


def zeros(**tensors):
    """Tensors of one module from (dtype, shape) pairs. A double underscore stands for a dot."""
    return {f"layer.{name.replace('__', '.')}": np.zeros(shape, dtype) for name, (dtype, shape) in tensors.items()}


# A 256 x 512 weight in each format that is not decoded: the config, the tensors, and the scheme to be found.
FOREIGN = {
    "AWQ": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        zeros(qweight=("i4", (512, 32)), qzeros=("i4", (4, 32)), scales=("f2", (4, 256))),
        ("awq", 4, 128),
    ),
    "GPTQ": (
        {"quant_method": "gptq", "bits": 8, "group_size": 64},
        zeros(qweight=("i4", (128, 256)), qzeros=("i4", (8, 64)), scales=("f2", (8, 256)), g_idx=("i4", (512,))),
        ("gptq", 8, 64),
    ),
    "bitsandbytes nf4": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        zeros(
            weight=("u1", (65536, 1)),
            weight__absmax=("f4", (2048,)),
            weight__quant_map=("f4", (16,)),
        )
        | {"layer.weight.quant_state.bitsandbytes__nf4": np.zeros(80, "u1")},
        ("nf4", 4, 64),
    ),
    "bitsandbytes int8": (
        {"load_in_8bit": True},
        zeros(weight=("i1", (256, 512)), SCB=("f4", (256,)), weight_format=("u1", ())),
        ("int8", 8, None),
    ),
    "compressed-tensors int": (
        {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {"num_bits": 4}}}},
        zeros(weight_packed=("i4", (256, 64)), weight_scale=("f2", (256, 4)), weight_shape=("i8", (2,))),
        ("int", 4, 128),
    ),
    "ModelOpt nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        zeros(weight=("u1", (256, 256)), weight_scale=(E4M3, (256, 32)), weight_scale_2=("f4", ())),
        ("nvfp4", 4, 16),
    ),
}
