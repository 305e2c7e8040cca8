"""Published models of traced architectures, run by llama.cpp and by transformers."""

import json
import os
import re

import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.tasks import convert
from tests.support.llama_cpp import embedding, generate, only_file, run
from tests.support.oracles import need_converter, need_hub_model, need_module, need_transformers

QUERY = "How many people live in Berlin?"
PASSAGES = ("Berlin has about 3.7 million inhabitants.", "Berlin is known for its museums.", "The naïve café is shut.")


def converted(source, output, quant, **keys):
    convert(source, "gguf", quant=quant, converter=need_converter(), output=output, **keys)
    return output


@pytest.mark.skipif(not os.environ.get("CONVLIB_SLOW_TESTS"), reason="takes minutes: set CONVLIB_SLOW_TESTS=1")
def test_smolvlm_names_the_colour_and_shape_that_it_is_shown(tmp_path):
    image, drawing = need_module("PIL.Image"), need_module("PIL.ImageDraw")
    source = tmp_path / "SmolVLM"
    source.mkdir()
    for file in need_hub_model("HuggingFaceTB/SmolVLM-256M-Instruct").iterdir():
        (source / file.name).symlink_to(file)
    # As published, every image is enlarged and cut into 17 tiles.
    settings = json.loads((source / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 512}}
    (source / "preprocessor_config.json").unlink()
    (source / "preprocessor_config.json").write_text(json.dumps(settings))
    picture = image.new("RGB", (512, 512), "white")
    drawing.Draw(picture).ellipse((96, 96, 416, 416), fill="red")
    picture.save(tmp_path / "picture.png")

    output = converted(source, tmp_path / "out", "Q8_0")
    files = ("-m", output / "SmolVLM-Q8_0.gguf", "--mmproj", output / "mmproj-SmolVLM-F16.gguf")
    question = ("--image", tmp_path / "picture.png", "-p", "What color is the shape, and what shape is it?")
    settings = ("-n", 24, "--temp", 0, "-t", 1, "-c", 512, "--no-warmup", "-fa", "off")
    answer = run("llama-mtmd-cli", *files, *question, *settings).lower()
    assert "red" in answer and "circle" in answer


def test_minilm_gives_transformers_vector(tmp_path):
    transformers, source = need_transformers(), need_hub_model("sentence-transformers/all-MiniLM-L6-v2")
    file = only_file(converted(source, tmp_path / "out", "F32"))
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(source),
        transformers.AutoModel.from_pretrained(source),
    )
    for text in PASSAGES:
        expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach().numpy()
        # llama.cpp approximates GELU.
        np.testing.assert_allclose(embedding(file, text, tmp_path), expected / np.linalg.norm(expected), atol=1e-3)


def test_the_minilm_reranker_gives_transformers_scores_for_one_token_type(tmp_path):
    transformers, source = need_transformers(), need_hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    with pytest.raises(ConvlibError, match="set inexact"):
        converted(source, tmp_path / "out", "F32")
    file = only_file(converted(source, tmp_path / "out", "F32", inexact=True))
    pairs = transformers.AutoTokenizer.from_pretrained(source)([QUERY] * 3, PASSAGES, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    # llama.cpp gives a passage's tokens the type of the query's.
    expected = model(pairs.input_ids, attention_mask=pairs.attention_mask).logits[:, 0]
    prompts = "\n".join(f"{QUERY}\t{passage}" for passage in PASSAGES)
    flags = ("--pooling", "rank", "--embd-normalize", -1, "-t", 1, "-fa", "off")
    scores = re.findall(r"rerank score \d+: +(\S+)", run("llama-embedding", "-m", file, "-p", prompts, *flags))
    np.testing.assert_allclose(list(map(float, scores)), expected.detach().numpy(), atol=0.02)


def test_gpt2_continues_a_text_as_transformers_does(tmp_path):
    transformers, source = need_transformers(), need_hub_model("openai-community/gpt2")
    file = only_file(converted(source, tmp_path / "out", "F32"))
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(source), "The capital of France is"
    given = tokenizer(prompt, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(source).generate(
        **given, max_new_tokens=12, do_sample=False
    )
    assert generate(file, prompt, 12).strip() == tokenizer.decode(ids[0]).removeprefix(prompt).strip()
