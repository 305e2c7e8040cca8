"""Published weights, through the real converters and loaders."""

from benchmarks.sweep.compare import convert_upstream, differences, load_strictly
from convlib.tasks import convert
from tests.support.oracles import need_hub_model, need_module


def test_smollm2_equals_mlx_lm_convert_and_answers(tmp_path):
    mlx_lm, source = need_module("mlx_lm"), need_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    convert(source, output=tmp_path / "ours", bits=4)
    mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []
    model, tokenizer = mlx_lm.load(str(tmp_path / "ours"))
    assert "four" in mlx_lm.generate(model, tokenizer, "one, two, three,", max_tokens=2)
    card = need_module("huggingface_hub").ModelCard.load(tmp_path / "ours" / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_smolvlm_equals_mlx_vlm_convert_and_loads_strictly(tmp_path):
    need_module("mlx_vlm")
    source = need_hub_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    convert(source, output=tmp_path / "ours", bits=4)
    convert_upstream("mlx-vlm", source, tmp_path / "theirs", bits=4)
    assert differences(tmp_path / "ours", tmp_path / "theirs") == []
    assert load_strictly("mlx-vlm", tmp_path / "ours").language_model.lm_head.bits == 4
