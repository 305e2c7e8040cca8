"""llama.cpp's flags. Those of mlx_lm.convert are tested with the command."""

import gguf
import pytest

from convlib.tasks import cli
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import visible
from tests.support.models import llama_config, llama_shapes, make_llama

WIDTHS = {"hidden_size": 256, "intermediate_size": 256}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_llama(tmp_path / "model", "float32", **WIDTHS)


def run(flags):
    return cli.run(f"convert model --to {flags}".split())


def types_in(path):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("flags", "path", "type"),
    [
        ("--outfile x.gguf --outtype q8_0", "x.gguf", "Q8_0"),
        ("--outfile model/x.gguf", "model/x.gguf", "F32"),
        ("--outfile a/b/x-{ftype}.gguf --outtype F16", "a/b/x-f16.gguf", "F16"),
        ("--outfile a/ --outtype auto", "a/model-F32.gguf", "F32"),
        ("--outfile empty --outtype bf16", "empty/model-BF16.gguf", "BF16"),
    ],
)
def test_outfile_is_the_file_that_is_written(tmp_path, flags, path, type):
    (tmp_path / "empty").mkdir()
    assert run(f"gguf {flags}") == 0
    assert list(tmp_path.rglob("*.gguf")) == [tmp_path / path]
    assert types_in(path)["blk.0.attn_q"] == type


def test_files_that_are_named_in_turn_all_stay(tmp_path):
    assert run("gguf --outfile out/a.gguf --outtype f16") == run("gguf --outfile out/b.gguf --outtype q8_0") == 0
    assert {"a.gguf", "b.gguf"} <= set(map(str, visible(tmp_path / "out")))


def test_a_ternary_outtype_leaves_the_ends_in_f16_as_the_converter_does():
    assert run("gguf --outfile out/x.gguf --outtype tq2_0") == 0
    types = types_in("out/x.gguf")
    assert [types[name] for name in ("token_embd", "output", "blk.1.attn_v")] == ["F16", "F16", "TQ2_0"]


def test_llama_quantizes_overrides_reach_the_file():
    overrides = r"--tensor-type BLK\.[1-9]{1,2}\.attn_(q|k)=Q8_0 --tensor-type ffn_=f16 --rule blk.0.ffn_up=Q4_1"
    ends = "--token-embedding-type q5_0 --output-tensor-type bf16"
    assert run(f"gguf --quant Q4_K_M --pure --outfile out/x.gguf {overrides} {ends}") == 0
    expected = {"token_embd": "Q5_0", "output": "BF16", "blk.0.attn_q": "Q4_K", "blk.1.attn_k": "Q8_0"}
    expected |= {"blk.1.attn_v": "Q4_K", "blk.0.ffn_up": "Q4_1", "blk.1.ffn_up": "F16"}
    assert expected.items() <= types_in("out/x.gguf").items()


def test_an_adapter_takes_the_converters_flags(tmp_path):
    save_adapter(tmp_path / "adapter", lora_pairs(llama_shapes(llama_config(**WIDTHS))))
    assert run("gguf-lora --adapter adapter --outfile out/x.gguf --outtype bf16") == 0
    assert set(types_in("out/x.gguf").values()) == {"BF16"}
    assert run("gguf-lora --adapter adapter --outfile beside.gguf") == 0
    assert set(types_in("beside.gguf").values()) == {"F32"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("gguf --outtype f16 --quant Q4_0", "quant is given twice"),
        ("gguf --outfile out/x.gguf -o out", "output is given twice"),
        ("gguf --outfile x.bin", "a name such as model.gguf"),
        ("gguf --outtype q4_k_m", "invalid choice"),
        ("gguf --tensor-type attn_(=q8_0", "no regular expression"),
        ("gguf --tensor-type attn_q", "neither PATTERN=SETTING"),
        ("gguf --pure", "Set `quant`"),
        ("gguf --quant Q4_0 IQ2_M", "IQ2_M cannot be made without an importance matrix"),
        ("gguf-lora --outtype q8_0", "invalid choice"),
        ("mlx --outtype f16", "for the mlx target"),
    ],
)
def test_a_mistake_gets_one_line(capsys, flags, message):
    assert run(flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
