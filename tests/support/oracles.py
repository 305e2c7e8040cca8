"""Finding the programs that tests compare with. One that is missing skips the test, or fails it in CI."""

import importlib
import os
import shutil
from pathlib import Path

import pytest


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"needs {name}: pip install '.[test,oracles]'")


def need_transformers():
    """With its models: without torch it imports, and has only tokenizers."""
    need_module("torch")
    return need_module("transformers")


def need_llama(program):
    """A program of llama.cpp. libggml-base is in ../lib beside it."""
    return Path(shutil.which(program) or missing(f"needs llama.cpp's {program} on PATH")).resolve()


def need_llama_source():
    """A llama.cpp source tree, for its converter and tokenizer test files."""
    return Path(os.environ.get("LLAMA_CPP_SOURCE") or missing("needs LLAMA_CPP_SOURCE, a llama.cpp source tree"))


def need_hub_model(repository):
    """The folder of a small real model, downloaded once."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors", "*.txt", "README.md"]))
    except Exception as error:
        missing(f"cannot download {repository}: {error}")


def need_converter():
    """The pinned converter, where .ci/oracles has put it. Tests name it in the key `converter`."""
    need_transformers()
    return Path(os.environ.get("LLAMA_CPP_CONVERTER") or missing("needs LLAMA_CPP_CONVERTER: source .ci/oracles"))
