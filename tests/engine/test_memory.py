"""The cap counts the plan."""

import os
import sys

import pytest

from benchmarks import llama
from benchmarks.checkpoints import write_checkpoint
from benchmarks.timing import time_commands
from convlib import ConvlibError
from convlib.engine.memory import MIB
from tests.support.builds import command

WIDTHS = {"hidden_size": 32, "moe_intermediate_size": 32, "head_dim": 8, "num_attention_heads": 4, "vocab_size": 64}


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is sampled as on Linux")
def test_135_000_tensors_build_to_two_variants_within_the_cap(tmp_path):
    config = llama.experts_config(**WIDTHS, num_key_value_heads=2, num_hidden_layers=117, num_experts=384)
    shapes = llama.shapes(config)
    assert len(shapes) > 135_000
    write_checkpoint(tmp_path / "model", config, shapes, shards=61, sparse=True)
    words = command("convlib", "convert", "model", "--bits", "4", "8", "--group-size", "32", "-o", "out/{variant}")
    assert time_commands([words], tmp_path, os.environ).peak <= 512 * MIB
    assert (tmp_path / "out/8bit/config.json").exists()


def test_a_plan_that_cannot_fit_names_the_cap_that_it_needs(project, monkeypatch):
    monkeypatch.setattr("convlib.tasks.run.plan_size", lambda *counts: 400 * MIB)
    with pytest.raises(ConvlibError, match="Set memory to 560M"):
        project.build()
    assert project.build(memory="560M").built
