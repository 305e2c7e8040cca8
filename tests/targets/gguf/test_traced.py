"""The gguf target through llama.cpp's converter. A trace takes seconds, so many tests share each one.

test_converter_sweep.py compares the bytes with upstream's.
"""

import json
import os
import shutil
import subprocess
import sys
import uuid

import gguf
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from convlib.tasks.targets.gguf.traced import asking, programs
from convlib.tasks.verify import verify
from tests.support.adapters import logits as logits_of
from tests.support.adapters import lora_pairs, merged, save_adapter
from tests.support.builds import computed, contents, run
from tests.support.hub import StandInHub
from tests.support.llama_cpp import last_logits, only_file, read_gguf, stop_tokens, values
from tests.support.models import (
    llama_config,
    llama_shapes,
    make_llama,
    random_weights,
    save_checkpoint,
    save_tokenizer,
)
from tests.support.oracles import need_converter, need_llama_source, need_module
from tests.support.quantized import make_fp8_llama
from tests.support.vocabularies import edit_json, save_byte_level, save_sentencepiece

# The converter loads Dream's tokenizer with trust_remote_code=True.
DREAM = {
    "model_type": "Dream",
    "architectures": ["DreamModel"],
    "auto_map": {"AutoConfig": "own.Config"},
    "vocab_size": 512,
    "sliding_window": 48,
    "unseen": uuid.uuid4().hex,
}
OWN_CODE = """
open({mark!r}, "w").close()
from transformers import PretrainedConfig as Config, PreTrainedTokenizerFast as Tokenizer
"""


@pytest.fixture
def children(monkeypatch):
    """The modules that are started."""
    started, run_child = [], asking.run_child
    for module in (asking, programs):
        monkeypatch.setattr(module, "run_child", lambda *given: started.append(given[0]) or run_child(*given))
    return started


def build(source, output, **keys):
    return convert(source, "gguf", output=output, **{"converter": need_converter(), **keys})


def floats(path):
    return {it.name: gguf.dequantize(it.data, it.tensor_type) for it in gguf.GGUFReader(path).tensors}


def save_dream_files(folder, mark):
    save_byte_level(folder)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    (folder / "chat_template.jinja").write_text("{{ messages[0]['content'] }}")
    edit_json(folder / "generation_config.json", eos_token_id=[300, 301], repetition_penalty=1.5)


@pytest.fixture(scope="module")
def dream(tmp_path_factory):
    """A source that has been built once, into `built` beside it."""
    root = tmp_path_factory.mktemp("dream")
    make_llama(root / "tiny", **DREAM)
    save_dream_files(root / "tiny", root / "mark")
    build(root / "tiny", root / "built", quant="Q8_0")
    return root / "tiny"


def test_a_models_own_code_never_runs(dream, tmp_path):
    mark = dream.parent / "mark"
    assert not mark.exists()
    # The converter's own call would have left the mark.
    # It runs in a process of its own, since it changes transformers' classes for good.
    load = f"import transformers; transformers.AutoTokenizer.from_pretrained({str(dream)!r}, trust_remote_code=True)"
    subprocess.run([sys.executable, "-c", load], env={**os.environ, "HF_MODULES_CACHE": str(tmp_path)}, check=True)
    assert mark.exists()
    mark.unlink()


def test_keys_are_corrected_and_hold_no_path(dream):
    built = dream.parent / "built"
    keys = values(only_file(built))
    assert only_file(built).name == "tiny-Q8_0.gguf"
    assert (keys["general.architecture"], keys["general.name"]) == ("dream", "tiny")
    assert keys["dream.context_length"] == DREAM["sliding_window"]
    assert keys["tokenizer.ggml.pre"] == "qwen2"
    assert keys["tokenizer.chat_template"] == "{{ messages[0]['content'] }}"
    assert keys["general.sampling.penalty_repeat"] == 1.5
    assert {300, 301} <= stop_tokens(only_file(built))
    assert not [key for key, value in keys.items() if isinstance(value, str) and "tmp" in value.lower()]
    record = (built / "conversion.json").read_text()
    assert str(need_converter().parent) not in record
    assert str(dream.parent) not in record


def test_other_presets_and_rules_share_the_trace(dream, tmp_path, children):
    results = build(dream, tmp_path / "{variant}", quant=["Q4_0", "F16"], rules="self_attn.q_proj=Q5_0")
    assert not children
    for result, usual in zip(results, ("Q4_0", "F16"), strict=True):
        types = {name: type for name, (type, *_) in read_gguf(only_file(result.output))[1].items()}
        assert [types[f"blk.1.{name}.weight"] for name in ("attn_q", "attn_k", "attn_norm")] == ["Q5_0", usual, "F32"]


def test_a_second_build_imports_no_torch(dream, tmp_path):
    flags = ("--to", "gguf", "--converter", need_converter(), "-o", tmp_path)
    imports = run("convlib", "convert", dream, *flags, PYTHONPROFILEIMPORTTIME="1")
    assert "| convlib.tasks.targets.gguf.traced" in " ".join(imports.split())
    assert " torch" not in imports
    assert only_file(tmp_path).name == "tiny-BF16.gguf"


def test_an_adapter_is_merged_unrounded_and_rebuilds_only_its_weights(dream, tmp_path, children):
    shapes = {name: shape for name, shape in llama_shapes(llama_config()).items() if "1.mlp.up" in name}
    adapter = save_adapter(tmp_path / "adapter", lora_pairs(shapes))
    build(dream, tmp_path / "out", quant="F32")
    with computed() as names:
        build(dream, tmp_path / "out", quant="F32", adapters=adapter, force=True)
    assert (names, children) == (["blk.1.ffn_up.weight"], [])
    written = floats(only_file(tmp_path / "out"))["blk.1.ffn_up.weight"]
    rounded = merged(dream, adapter).tensors["model.layers.1.mlp.up_proj.weight"].numpy()
    assert np.array_equal(written.astype(rounded.dtype), rounded)
    assert not np.array_equal(written, rounded.astype(np.float32))


def test_a_packed_source_is_decoded(dream, tmp_path):
    plain = make_fp8_llama(tmp_path / "tiny", **DREAM)
    save_dream_files(tmp_path / "tiny", dream.parent / "mark")
    build(tmp_path / "tiny", tmp_path / "out")
    written = floats(only_file(tmp_path / "out"))["blk.0.ffn_down.weight"]
    assert np.array_equal(written, plain["model.layers.0.mlp.down_proj.weight"])


def test_a_streamed_source_gives_the_same_file(dream, tmp_path):
    hub = StandInHub()
    try:
        hub.publish(dream)
        flags = ("--to", "gguf", "--quant", "Q8_0", "--converter", need_converter(), "--stream", "-o", tmp_path / "out")
        run("convlib", "convert", hub.name, *flags, **hub.environment(tmp_path / "home"))
    finally:
        hub.close()
    assert read_gguf(only_file(tmp_path / "out"))[1] == read_gguf(only_file(dream.parent / "built"))[1]


def stub_checkout(folder, body):
    (folder / "gguf-py").mkdir(parents=True)
    (folder / "convert_hf_to_gguf.py").write_text(body)
    return folder


def test_verify_runs_no_converter_that_a_folder_names(dream, tmp_path, capsys):
    copy = shutil.copytree(dream.parent / "built", tmp_path / "copy")
    named = stub_checkout(tmp_path / "named", f"open({str(tmp_path / 'mark')!r}, 'w')")
    edit_json(copy / ".convlib" / "recipe.json", source=str(dream), converter=str(named))
    assert verify(copy, as_json=True) == 0
    assert json.loads(capsys.readouterr().out)["compared"]
    assert not (tmp_path / "mark").exists()


UNTRACEABLE = """
import sys, torch
from safetensors.torch import load_file

class ModelBase:
    load_hparams = None

def main():
    torch.empty(128).copy_(load_file(sys.argv[1] + "/model.safetensors")["model.norm.weight"])
"""


def test_refuses_by_name_before_anything_is_written(dream, tmp_path):
    with pytest.raises(ConvlibError, match=r"this Dream .* writes a weight into a buffer, with torch's copy_"):
        build(dream, tmp_path / "out", converter=stub_checkout(tmp_path / "stub", UNTRACEABLE))
    with pytest.raises(ConvlibError, match=r"has no convert_hf_to_gguf\.py"):
        build(dream, tmp_path / "out", converter=tmp_path)
    with pytest.raises(ConvlibError, match=r"pip install '\.\[llama-cpp\]'.*convlib setup llama\.cpp"):
        build(dream, tmp_path / "out", converter=None)
    wide = shutil.copytree(dream, tmp_path / "wide")
    edit_json(wide / "config.json", vocab_size=250_000)
    with pytest.raises(ConvlibError, match=r"Set memory to 6\d\dM or more"):
        build(wide, tmp_path / "out", memory="512M")
    edit_json(wide / "config.json", architectures=["DistilBertForSequenceClassification"])
    with pytest.raises(ConvlibError, match="classifier has a ReLU"):
        build(wide, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_head_that_the_converter_would_drop_is_refused(tmp_path):
    gemma = {"model_type": "gemma", "architectures": ["GemmaForCausalLM"], "vocab_size": 512}
    weights = make_llama(tmp_path / "gemma", **gemma)
    (tmp_path / "gemma" / "tokenizer.json").unlink()
    save_sentencepiece(tmp_path / "gemma")
    with pytest.raises(ConvlibError, match=r"lm_head\.weight differs from the embedding"):
        build(tmp_path / "gemma", tmp_path / "out")
    save_checkpoint(tmp_path / "gemma", weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})
    (result,) = build(tmp_path / "gemma", tmp_path / "out")
    assert "Left out, as llama.cpp's converter has no use for them: lm_head.weight." in result.notes


def test_gpt2_with_its_stored_masks_agrees_with_transformers(tmp_path):
    matrices = {"attn.c_attn": (64, 192), "attn.c_proj": (64, 64), "mlp.c_fc": (64, 256), "mlp.c_proj": (256, 64)}
    modules = {f"h.0.{name}": shape for name, shape in {**matrices, "ln_1": (64,), "ln_2": (64,)}.items()}
    shapes = {
        "wte.weight": (320, 64),
        "wpe.weight": (512, 64),
        "h.0.attn.bias": (1, 1, 8, 8),
        "h.0.attn.masked_bias": (),
    }
    for module, shape in {**modules, "ln_f": (64,)}.items():
        shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[-1:]}
    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 1, "n_positions": 512, "vocab_size": 320}
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], **sizes}
    save_tokenizer(save_checkpoint(tmp_path / "gpt2", random_weights(shapes, np.float32), config))
    build(tmp_path / "gpt2", tmp_path / "out")
    assert only_file(tmp_path / "out").name == "gpt2-F32.gguf"
    ids, logits = last_logits(only_file(tmp_path / "out"), "the quick brown fox", tmp_path)
    expected = logits_of(need_module("transformers").AutoModelForCausalLM.from_pretrained(tmp_path / "gpt2"), ids)[
        0, -1
    ]
    assert np.abs(logits - expected).max() < 0.01 * expected.std()


def test_an_older_converter_looks_at_values_and_torch_computes_once(tmp_path, children):
    mixer = {"A_log": (128, 16), "D": (128,), "in_proj.weight": (256, 64)}
    shapes = {f"backbone.layers.{number}.mixer.{name}": shape for name, shape in mixer.items() for number in (0, 1)}
    weights = random_weights({"backbone.embeddings.weight": (320, 64), **shapes})
    weights["lm_head.weight"] = weights["backbone.embeddings.weight"]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 320, "unseen": uuid.uuid4().hex}
    config = {"model_type": "mamba", "architectures": ["MambaForCausalLM"], **sizes}
    save_tokenizer(save_checkpoint(tmp_path / "mamba", weights, config))
    build(tmp_path / "mamba", tmp_path / "out", quant="Q4_0", converter=need_llama_source())
    assert children == ["convlib.tracer.llama_cpp"] * 2 + ["convlib.tracer.llama_cpp.compute"]
    written, torch = floats(only_file(tmp_path / "out")), need_module("torch")
    assert "output.weight" not in written, "the converter drops a head that equals the embedding"
    logarithms = torch.tensor(weights["backbone.layers.1.mixer.A_log"].astype(np.float32))
    assert np.array_equal(written["blk.1.ssm_a"], -torch.exp(logarithms).numpy())


def test_quants_in_one_folder_share_gemmas_projector(tmp_path):
    text = llama_config(model_type="gemma3_text", tie_word_embeddings=True, query_pre_attn_scalar=32)
    text["sliding_window_pattern"] = 2
    shapes = llama_shapes(text)
    for number in range(2):
        norms = {"self_attn.q_norm": 32, "self_attn.k_norm": 32}
        norms |= {f"{place}_feedforward_layernorm": 128 for place in ("pre", "post")}
        shapes |= {f"model.layers.{number}.{name}.weight": (width,) for name, width in norms.items()}
    tower = {
        "vision_tower.encoder.layers.0.mlp.fc1.weight": (64, 32),
        "multi_modal_projector.mm_soft_emb_norm.weight": (32,),
    }
    weights = random_weights({f"language_model.{name}": shape for name, shape in shapes.items()} | tower)
    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    vision["model_type"] = "siglip_vision_model"
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    source = save_checkpoint(tmp_path / "sees", weights, config | {"text_config": text, "vision_config": vision})
    save_tokenizer(source)
    edit_json(source / "preprocessor_config.json", image_mean=[0.5] * 3, image_std=[0.5] * 3, image_seq_length=256)

    (alone,) = build(source, tmp_path / "alone", quant="Q8_0", converter=None)
    assert "convlib setup llama.cpp" in alone.notes[0]
    results = build(source, tmp_path / "out", quant="Q8_0")
    with computed() as names:
        results += build(source, tmp_path / "out", quant="Q4_0")
    assert not [name for name in names if name.startswith(("v.", "mm."))]
    files = contents(tmp_path / "out")
    assert sorted(files) == ["conversion.json", "mmproj-sees-F16.gguf", "sees-Q4_0.gguf", "sees-Q8_0.gguf"]
    assert files["sees-Q8_0.gguf"] == contents(alone.output)["sees-Q8_0.gguf"]
    assert all(result.usage.endswith(f"--mmproj {tmp_path}/out/mmproj-sees-F16.gguf") for result in results)
    norm = weights["multi_modal_projector.mm_soft_emb_norm.weight"].astype(np.float32)
    assert np.array_equal(floats(tmp_path / "out" / "mmproj-sees-F16.gguf")["mm.soft_emb_norm.weight"], norm + 1)
    with computed() as names:
        build(source, tmp_path / "out", quant="Q8_0")
    assert not names
