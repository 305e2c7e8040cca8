"""Which files make up a GGUF source, and which are no model."""

import shutil

import pytest

from convlib.errors import ConvlibError
from convlib.formats.gguf import string
from convlib.formats.gguf.names import model_name
from convlib.tasks import convert
from tests.support import llama_cpp
from tests.support.gguf_sources import edited, llama_gguf, to_gguf


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return llama_gguf(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def splits(whole, tmp_path):
    (tmp_path / "splits").mkdir()
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, whole, tmp_path / "splits/Tiny-BF16")
    return sorted((tmp_path / "splits").iterdir())


def test_any_split_or_their_folder_gives_the_whole_file_back(whole, splits, tmp_path):
    for number, source in enumerate((splits[0], splits[2], splits[0].parent)):
        merged = to_gguf(source, tmp_path / str(number))
        assert (merged.name, merged.read_bytes()) == (whole.name, whole.read_bytes())


def test_a_missing_renamed_or_misplaced_split_is_named(splits, tmp_path):
    shutil.copy(splits[0], tmp_path / "renamed.gguf")
    with pytest.raises(ConvlibError, match=r"renamed\.gguf is one of 3 splits"):
        convert(tmp_path / "renamed.gguf", "gguf", output=tmp_path / "out")
    shutil.copy(splits[1], splits[2])
    with pytest.raises(ConvlibError, match=r"00003-of-00003\.gguf is not split 3"):
        convert(splits[0], "gguf", output=tmp_path / "out")
    splits[1].unlink()
    with pytest.raises(ConvlibError, match=r"lacks Tiny-BF16-00002-of-00003\.gguf"):
        convert(splits[0], "gguf", output=tmp_path / "out")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.type": string("imatrix"), "general.architecture": None}, "is an importance matrix"),
        ({"general.type": string("adapter")}, "is a LoRA"),
        ({"general.architecture": string("clip")}, "is a projector"),
        ({"general.architecture": None}, "is not a model"),
    ],
)
def test_a_gguf_that_is_no_model_is_refused(whole, tmp_path, keys, message):
    with pytest.raises(ConvlibError, match=f"x.gguf {message}"):
        convert(edited(whole, tmp_path / "x.gguf", keys), "gguf", output=tmp_path / "out", quant="Q8_0")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("X-BF16.gguf", "X"),
        ("Llama-3.2-1B.i1-IQ3_XXS.gguf", "Llama-3.2-1B"),
        ("Qwen3-30B-A3B-UD-Q4_K_XL-00002-of-00003.gguf", "Qwen3-30B-A3B"),
        ("gemma-3-4b-it-q4_0-imat.GGUF", "gemma-3-4b-it-imat"),
        ("ggml-model-f16.gguf", "ggml-model"),
        ("Q8_0.gguf", "model"),
        ("Elf16-Q4.gguf", "Elf16-Q4"),
    ],
)
def test_a_name_loses_its_type_and_nothing_else(name, model):
    assert model_name(name) == model
