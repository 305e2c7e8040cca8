"""Bundles, read back by gguf-py. Quantized blocks are compared with libggml's."""

import hashlib
import json
import math
from unittest import mock

import gguf
import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.files import SourceFile
from convlib.sources.location import Location
from convlib.steps.digest import Sha256
from convlib.tasks import convert
from convlib.tasks.targets.llm2vec import Llm2Vec
from tests.support.adapters import PREFIX, lora_pairs, merged, save_adapter
from tests.support.builds import contents, rewritten, run, stamps
from tests.support.libggml import ggml_encode
from tests.support.models import BF16, llama_config, llama_shapes, make_llama, save_checkpoint, save_tokenizer

WIDTHS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 3}
SHAPES = llama_shapes(llama_config(**WIDTHS))
MODULES = [*(f"self_attn.{name}_proj" for name in "qkvo"), *(f"mlp.{name}_proj" for name in ("gate", "up", "down"))]
ROLES = [module.replace("self_attn.", "attn_").replace("mlp.", "ffn_") for module in MODULES]
FILES = ["tokenizer.gguf", "embedding.gguf", "final-norm.gguf", "layer-00.gguf", "layer-01.gguf", "layer-02.gguf"]
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_3_8B |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "rope_theta": 500000.0}


def backbone_pairs(rank, seed):
    """LLM2Vec's adapters wrap the bare backbone, so their keys have one `model.` fewer."""
    return {key.replace(f"{PREFIX}model.", PREFIX): value for key, value in lora_pairs(SHAPES, rank, seed).items()}


def pair(tensors, layer, module):
    return [tensors[f"{PREFIX}layers.{layer}.{module}.lora_{role}.weight"] for role in "AB"]


class Project:
    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out"
        self.weights = make_llama(folder / "base", shards=2, **WIDTHS)
        self.mntp, self.supervised = backbone_pairs(16, 1), backbone_pairs(16, 2)
        self.save("mntp", self.mntp)
        self.save("supervised", self.supervised)

    def save(self, name, tensors, **config):
        save_adapter(self.folder / name, tensors, **{"r": 16, "lora_alpha": 32, **config})

    def build(self, **keys):
        adapters = {"adapters": self.folder / "mntp", "branch_adapter": self.folder / "supervised"}
        return convert(self.folder / "base", "llm2vec", **{"output": self.output, **adapters, **keys})[0]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def read(path):
    """Each key's types and value, and each tensor's type and data."""
    reader = gguf.GGUFReader(path)
    fields = {key: (f.types[0].name, f.contents()) for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    return fields, {tensor.name: (tensor.tensor_type.name, np.array(tensor.data)) for tensor in reader.tensors}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_layers_hold_the_merged_base_and_the_branch(project):
    project.build()
    for layer in range(3):
        fields, tensors = read(project.output / f"layer-0{layer}.gguf")
        parts = [f"{role}_{part}.weight" for role in ROLES for part in ("base", "lora_a", "lora_b")]
        assert list(tensors) == ["attn_norm.weight", "ffn_norm.weight", *parts]
        norm = project.weights[f"model.layers.{layer}.post_attention_layernorm.weight"]
        assert tensors["ffn_norm.weight"][1].tobytes() == norm.tobytes()
        for module, role in zip(MODULES, ROLES, strict=True):
            a, b = pair(project.mntp, layer, module)
            expected = (project.weights[f"model.layers.{layer}.{module}.weight"] + 2 * (b @ a)).astype(BF16)
            kind, data = tensors[f"{role}_base.weight"]
            assert kind == "BF16" and (data.view(BF16) != expected).mean() < 2e-4
            for part, factor in zip("ab", pair(project.supervised, layer, module), strict=True):
                np.testing.assert_array_equal(tensors[f"{role}_lora_{part}.weight"][1], factor, strict=True)
    assert list(fields.items())[:8] == [
        ("general.architecture", ("STRING", "kimodo-llm2vec-layer")),
        ("general.alignment", ("UINT32", 32)),
        ("kimodo.format_version", ("UINT64", 1)),
        ("kimodo.component", ("STRING", "transformer_layer")),
        ("kimodo.hidden_size", ("UINT64", 256)),
        ("kimodo.heads", ("UINT64", 8)),
        ("kimodo.key_value_heads", ("UINT64", 2)),
        ("kimodo.rope_theta", ("UINT64", 10000)),
    ]
    for file, kind, name in [("embedding", "token_embedding", "embed_tokens"), ("final-norm", "final_norm", "norm")]:
        fields, tensors = read(project.output / f"{file}.gguf")
        assert fields["kimodo.component"][1] == kind
        assert tensors[f"{kind}.weight"][1].tobytes() == project.weights[f"model.{name}.weight"].tobytes()


def test_tokenizer_and_manifests(project):
    result = project.build()
    stored = json.loads((project.folder / "base/tokenizer.json").read_text())["model"]
    fields, tensors = read(project.output / "tokenizer.gguf")
    assert not tensors and fields["kimodo.bos_token_id"] == ("UINT32", stored["vocab"]["<s>"])
    assert {token: id for id, token in enumerate(fields["kimodo.tokenizer.tokens"][1])} == stored["vocab"]
    assert fields["kimodo.tokenizer.merges"][1] == [" ".join(merge) for merge in stored["merges"]]
    assert (project.output / "tokenizer.gguf").read_bytes().endswith(" ".join(stored["merges"][-1]).encode())
    manifest = json.loads((project.output / "MANIFEST.json").read_text())
    paths = [project.output / name for name in FILES]
    assert manifest["files"] == [{"path": p.name, "bytes": p.stat().st_size, "sha256": sha256(p)} for p in paths]
    assert (project.output / "SHA256SUMS").read_text() == "".join(f"{sha256(p)}  {p.name}\n" for p in paths)
    assert [entry["role"] for entry in manifest["source_files"]] == [
        "base",
        "base",
        "mntp_adapter",
        "supervised_adapter",
    ]
    for entry in manifest["source_files"]:
        assert entry["sha256"] == sha256(project.folder / entry["source"] / entry["path"])
    warning = next(note for note in result.notes if "kimodo.cpp" in note)
    assert "layers 3 (not 32)" in warning and "rope theta 10000.0" in warning and "rank" not in warning


def test_embedded_digests_are_each_taken_once(project):
    with mock.patch.object(Sha256, "compute", autospec=True, side_effect=Sha256.compute) as hashing:
        project.build(provenance="embedded", jobs=4)
    hashed = [call.args[0].content.name for call in hashing.call_args_list]
    assert sum(name.endswith(".safetensors") for name in hashed) == 4
    shards = sorted((project.folder / "base").glob("*.safetensors"))
    for name in FILES[1:]:
        fields = {key: value for key, (_, value) in read(project.output / name)[0].items()}
        assert fields["kimodo.base_sha256"] == ",".join(map(sha256, shards))
        for role in ("mntp", "supervised"):
            assert fields[f"kimodo.{role}_adapter_sha256"] == sha256(
                project.folder / role / "adapter_model.safetensors"
            )
    project.save("mntp", backbone_pairs(16, 3))
    project.build(provenance="embedded")
    recorded = read(project.output / "final-norm.gguf")[0]["kimodo.mntp_adapter_sha256"][1]
    assert recorded == sha256(project.folder / "mntp/adapter_model.safetensors")


def save_sparse(path, shapes, dtype):
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * {"BF16": 2, "F32": 4}[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)


def test_the_published_sizes_are_planned_from_headers_alone(tmp_path):
    config = llama_config(**LLAMA_3_8B)
    shapes = list(llama_shapes(config).items())
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_tokenizer(tmp_path)
    for number in range(4):
        save_sparse(tmp_path / f"model-0000{number + 1}-of-00004.safetensors", dict(shapes[number::4]), "BF16")
    factors = {}
    for name, (*rows, columns) in shapes:
        if name.endswith("_proj.weight"):
            module = f"base_model.{name.removesuffix('.weight')}"
            factors |= {f"{module}.lora_A.weight": (16, columns), f"{module}.lora_B.weight": (*rows, 16)}
    adapter = save_adapter(tmp_path / "adapter", {}, r=16, lora_alpha=32)
    save_sparse(adapter / "adapter_model.safetensors", factors, "F32")

    def plan(**keys):
        options = Llm2Vec.options(branch_adapter=Location(adapter), provenance="embedded", **keys)
        with mock.patch.object(SourceFile, "hash_range", side_effect=AssertionError("planning read a whole file")):
            return Llm2Vec().plan(merged(tmp_path, adapter), options)

    bundle = plan()
    sizes = {artifact.path: artifact.size for artifact in bundle.artifacts if not artifact.last}
    layers = {f"layer-{number:02d}.gguf": 441_469_344 for number in range(32)}
    assert sizes == {"embedding.gguf": 1_050_674_240, "final-norm.gguf": 9_248, **layers}
    assert bundle.notes[0].partition(": kimodo")[2].partition(": ")[2].startswith("tokens ")
    gigabytes = {"BF16": 15.18, "Q8_0": 8.14, "Q6_K": 6.32, "Q5_K": 5.33, "Q4_K": 4.39, "Q4_K_M": 5.06}
    assert {q: round(plan(pack=True, quant=(q,)).artifacts[1].size / 1e9, 2) for q in gigabytes} == gigabytes


@pytest.mark.parametrize("name", ["mntp", "supervised"])
def test_one_changed_layer_rewrites_its_file_and_the_manifests(project, name):
    project.build()
    before, tensors = stamps(project.output), getattr(project, name)
    key = f"{PREFIX}layers.1.mlp.up_proj.lora_B.weight"
    project.save(name, tensors | {key: tensors[key] * 2})
    flags = ["--adapter", "mntp", "--branch-adapter", "supervised", "-o", "out", "--dry-run"]
    assert f"{key} changed" in run("convlib", "convert", "base", "--to", "llm2vec", *flags, cwd=project.folder)
    project.build()
    assert rewritten(project.output, before) == ["MANIFEST.json", "SHA256SUMS", "conversion.json", "layer-01.gguf"]
    project.build(output=project.folder / "clean")
    assert contents(project.output) == contents(project.folder / "clean")


def test_quantized_variants_equal_libggml(project):
    project.build()
    quants = ["q8_0", "q6_k", "q5_k", "q4_k", "q4_k_m"]
    project.build(quant=quants, output=project.folder / "{variant}")
    mixed = {"token": "Q5_K", "attn_q": "Q5_K", "attn_k": "Q5_K", "attn_v": "Q6_K", "ffn_down": "Q6_K"}
    for file in ("embedding.gguf", "layer-01.gguf", "final-norm.gguf"):
        plain_fields, plain = read(project.output / file)
        for quant in quants:
            fields, tensors = read(project.folder / quant / file)
            added = ["kimodo.quantization", "kimodo.quantization_recipe", "general.quantization_version"]
            assert list(fields) == [*plain_fields, *added] and fields[added[0]][1] == quant
            for name, (kind, data) in plain.items():
                if name.endswith(("_base.weight", "embedding.weight")):
                    kind = next((mixed[start] for start in mixed if name.startswith(start)), "Q4_K")
                    kind = kind if quant == "q4_k_m" else quant.upper()
                    data = ggml_encode(data.view(BF16), kind)
                assert (tensors[name][0], tensors[name][1].tobytes()) == (kind, data.tobytes()), (quant, name)


def test_pack_holds_the_components_bytes(project):
    project.build(quant="q8_0")
    expected = read(project.output / "embedding.gguf")[1]
    for layer in range(3):
        expected |= {f"layer.0{layer}.{n}": t for n, t in read(project.output / f"layer-0{layer}.gguf")[1].items()}
    expected |= read(project.output / "final-norm.gguf")[1]
    project.build(quant="q8_0", pack=True)
    assert sorted(path.name for path in project.output.glob("*.gguf")) == ["Llama-3-Kimodo-Q8_0.gguf", "tokenizer.gguf"]
    fields, tensors = read(project.output / "Llama-3-Kimodo-Q8_0.gguf")
    assert [(n, k, d.tobytes()) for n, (k, d) in tensors.items()] == [
        (n, k, d.tobytes()) for n, (k, d) in expected.items()
    ]
    assert list(fields.items())[-4:] == [
        ("general.architecture", ("STRING", "kimodo-llm2vec")),
        ("kimodo.component", ("STRING", "text_encoder")),
        ("kimodo.format_version", ("UINT32", 2)),
        ("kimodo.layer_count", ("UINT32", 3)),
    ]
    variants = json.loads((project.output / "MANIFEST.json").read_text())["variants"]
    assert variants == {"q8_0": {"weights": "Llama-3-Kimodo-Q8_0.gguf", "tokenizer": "tokenizer.gguf"}}


@pytest.mark.parametrize(("rank", "alpha"), [(4, 12), (16, 8), (24, 48)])
def test_the_branch_is_the_same_at_kimodos_scale_of_2(project, rank, alpha):
    partial = {key: value for key, value in backbone_pairs(rank, 5).items() if "k_proj" not in key}
    project.save("supervised", partial, r=rank, lora_alpha=alpha)
    notes = " ".join(project.build(layers=2).notes)
    tensors = read(project.output / "layer-02.gguf")[1]
    (_, ours_a), (_, ours_b) = (tensors[f"attn_q_proj_lora_{part}.weight"] for part in "ab")
    a, b = pair(partial, 2, "self_attn.q_proj")
    np.testing.assert_allclose(2 * ours_b @ ours_a, alpha / rank * b @ a, atol=1e-7)
    assert len(ours_a) == max(rank, 16) and ("branch rank 24 (not 16)" in notes) == (rank == 24)
    absent = tensors["attn_k_proj_lora_b.weight"][1]
    assert absent.shape == (128, 16) and not absent.any()


def test_layers_selects_files(project):
    project.build(layers="1-2,final-norm", adapters=None, branch_adapter=None)
    assert {path.name for path in project.output.glob("*.gguf")} == {"tokenizer.gguf", *FILES[4:], "final-norm.gguf"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"layers": "2-3"}, "has layers 0 to 2"),
        ({"layers": "first"}, "expected a number"),
        ({"layers": 1, "pack": True}, "holds every layer"),
        ({"dtype": "float16"}, "does not load float16"),
        ({"shard_size": "1G"}, "Leave out `shard_size`"),
    ],
)
def test_refused_keys(project, keys, message):
    with pytest.raises(ConvlibError, match=message):
        project.build(**keys)


def test_what_a_bundle_cannot_hold_is_refused(project):
    head = {f"{PREFIX}lm_head.lora_A.weight": np.ones((16, 256), "f4")}
    project.save("supervised", head | {f"{PREFIX}lm_head.lora_B.weight": np.ones((320, 16), "f4")})
    with pytest.raises(ConvlibError, match="no place for LoRA on lm_head"):
        project.build()
    project.save("supervised", project.supervised | {f"{PREFIX}norm.weight": np.ones(256, "f4")})
    with pytest.raises(ConvlibError, match=r"Adapter supervised: .* norm\.weight needs more"):
        project.build()
    biased = project.weights | {"model.layers.0.self_attn.q_proj.bias": np.ones(512, BF16)}
    save_checkpoint(project.folder / "base", biased, shards=2)
    with pytest.raises(ConvlibError, match=r"no place for .*q_proj\.bias"):
        project.build(branch_adapter=None)
    make_llama(project.folder / "narrow")
    with pytest.raises(ConvlibError, match="rows of 128, which Q4_K's blocks of 256 do not divide"):
        convert(project.folder / "narrow", "llm2vec", quant="Q4_K", output=project.output)
