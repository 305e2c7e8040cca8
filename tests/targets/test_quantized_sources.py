"""Quantized sources through whole builds, against mlx-lm, transformers and gguf-py."""

import json

import numpy as np
import pytest

from convlib.tasks import convert
from tests.support.gpt_oss import make_gpt_oss
from tests.support.models import differing, load_weights, make_llama, save_checkpoint
from tests.support.oracles import need_hub_model, need_module, need_transformers
from tests.support.quantized import edit_config, make_fp8_llama, mlx_convert


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def build(source, output, **keys):
    (result,) = convert(source, output=output, **keys)
    return result


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """The Hugging Face folder, and the MXFP4-Q4 that mlx-lm makes of it."""
    folder = tmp_path_factory.mktemp("gpt-oss")
    make_gpt_oss(folder / "source")
    return folder / "source", mlx_convert(folder / "source", folder / "mlx-lm", quantize=True)


def test_gpt_oss_to_mxfp4_q4_equals_mlx_lm(tmp_path, gpt_oss):
    source, expected = gpt_oss
    result = build(source, tmp_path / "out", target="mlx", bits=4)
    assert differing(load_weights(result.output), load_weights(expected)) == []
    assert config_of(result.output)["quantization"] == config_of(expected)["quantization"]
    assert any("precision was already lost" in note for note in result.notes)


def test_mxfp4_q4_back_to_safetensors_runs_in_transformers_as_in_mlx_lm(tmp_path, gpt_oss):
    mx, torch, quantized = need_module("mlx.core"), need_module("torch"), gpt_oss[1]
    output = build(quantized, tmp_path / "out", target="safetensors", dtype="bfloat16").output
    assert {array.dtype for array in load_weights(output).values()} == {mx.bfloat16}
    load = need_transformers().AutoModelForCausalLM.from_pretrained
    ours, report = load(output, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    tokens = np.random.default_rng(0).integers(0, 320, (1, 24))
    logits, utils = ours(torch.from_numpy(tokens)).logits.detach().numpy(), need_module("mlx_lm.utils")

    def errors(theirs):
        theirs.set_dtype(mx.float32)
        expected = np.array(theirs(mx.array(tokens)))
        return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)

    # Decoded weights are rounded to BF16, which can also tip a router's choice for a token.
    assert np.median(errors(utils.load_model(quantized)[0])) < 0.02
    assert errors(utils.dequantize_model(utils.load_model(quantized)[0])).max() < 0.002


def test_gpt_osss_experts_come_back_from_mlx_as_they_were(tmp_path, gpt_oss):
    direct, returned = (build(s, tmp_path / s.name, target="safetensors").output for s in gpt_oss)
    direct, returned = ({n: w for n, w in load_weights(f).items() if "experts" in n} for f in (direct, returned))
    assert len(direct) == 8
    assert differing(direct, returned) == []


@pytest.mark.parametrize("layout", [0, 1], ids=["from Hugging Face", "from MLX"])
def test_gpt_osss_experts_reach_gguf_unchanged(tmp_path, gpt_oss, layout):
    gguf, mx, stored = need_module("gguf"), need_module("mlx.core"), load_weights(gpt_oss[1])
    (file,) = build(gpt_oss[layout], tmp_path / "out", target="gguf", quant="Q8_0").output.glob("*.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name in ("gate", "up", "down"):
        module, ours = f"model.layers.1.mlp.experts.{name}_proj", tensors[f"blk.1.ffn_{name}_exps.weight"]
        expected = mx.dequantize(stored[f"{module}.weight"], stored[f"{module}.scales"], mode="mxfp4", dtype=mx.float32)
        assert ours.tensor_type.name == "MXFP4"
        assert np.array_equal(gguf.dequantize(ours.data, ours.tensor_type), np.array(expected))


@pytest.mark.parametrize(("mode", "bits"), [("affine", 3), ("mxfp4", 4), ("nvfp4", 4), ("mxfp8", 8)])
def test_an_mlx_model_keeps_its_codes_and_decodes_as_mlx_lm_does(tmp_path, mode, bits):
    make_llama(tmp_path / "plain")
    source = mlx_convert(tmp_path / "plain", tmp_path / "source", quantize=True, q_mode=mode, q_bits=bits)
    again = build(source, tmp_path / "again", target="mlx", mode=mode, bits=bits).output
    assert differing(load_weights(again), load_weights(source)) == []
    decoded = build(source, tmp_path / "decoded", target="safetensors").output
    assert differing(load_weights(decoded), load_weights(mlx_convert(source, tmp_path / "d", dequantize=True))) == []
    assert not config_of(decoded).keys() & {"quantization", "quantization_config"}


def test_an_mlx_model_gives_the_gguf_of_its_decoded_weights(tmp_path):
    make_llama(tmp_path / "plain")
    source = mlx_convert(tmp_path / "plain", tmp_path / "source", quantize=True)

    def gguf_tensors(folder):
        (file,) = build(folder, tmp_path / f"{folder.name}-out", target="gguf", quant="Q8_0").output.glob("*.gguf")
        return {tensor.name: tensor.data.tobytes() for tensor in need_module("gguf").GGUFReader(file).tensors}

    assert gguf_tensors(source) == gguf_tensors(mlx_convert(source, tmp_path / "decoded", dequantize=True)) != {}


@pytest.mark.parametrize("keys", [{"target": "mlx", "bits": 4}, {"target": "safetensors"}], ids=str)
def test_an_fp8_model_converts_as_its_scaled_weights_do(tmp_path, keys):
    weights = make_fp8_llama(tmp_path / "fp8")
    save_checkpoint(tmp_path / "plain", weights, config_of(tmp_path / "fp8"))
    edit_config(tmp_path / "plain", lambda config: config.pop("quantization_config"))
    ours, expected = (build(tmp_path / name, tmp_path / f"{name}-out", **keys).output for name in ("fp8", "plain"))
    assert differing(load_weights(ours), load_weights(expected)) == []
    assert config_of(ours) == config_of(expected)


def test_a_quantized_smollm2_decodes_as_mlx_lm_does(tmp_path):
    source = build(need_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "q4", target="mlx", bits=4).output
    ours = build(source, tmp_path / "ours", target="safetensors", dtype="bfloat16").output
    expected = mlx_convert(source, tmp_path / "mlx-lm", dequantize=True)
    assert differing(load_weights(ours), load_weights(expected)) == []
