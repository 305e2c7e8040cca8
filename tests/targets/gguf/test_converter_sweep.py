"""A dozen of the converter sweep's architectures, and what the recorded results and the page say of the rest."""

import subprocess
import sys

import pytest

from tests.support.builds import ROOT
from tests.support.oracles import need_converter, need_llama, need_transformers

# The packaged llama-quantize is older than the converter. It knows all their tensors, but not all of Qwen3.5's.
CASES = {
    "BertModel": ("bert", "", False),
    "DeepseekV3ForCausalLM": ("deepseek2", "", False),
    "Gemma3ForConditionalGeneration": ("", "gemma3", False),
    "Gemma4ForConditionalGeneration": ("gemma4", "gemma4v", False),
    "Glm4MoeForCausalLM": ("glm4moe", "", True),
    "GlmOcrForConditionalGeneration": ("glm4", "glm4v", True),
    "GPTNeoXForCausalLM": ("gptneox", "", False),
    "GraniteMoeHybridForCausalLM": ("granitehybrid", "", False),
    "KimiLinearForCausalLM": ("kimi-linear", "", False),
    "Lfm2VlForConditionalGeneration": ("lfm2", "lfm2", False),
    "Mamba2ForCausalLM": ("mamba2", "", False),
    "T5ForConditionalGeneration": ("t5", "", False),
    "VoxtralForConditionalGeneration": ("llama", "voxtral", False),
}


@pytest.fixture
def report():
    need_transformers()
    from benchmarks.converter_sweep import report

    return report


def test_every_tensor_and_key_equals_upstreams(report, tmp_path):
    need_converter()
    results = tmp_path / "results.json"
    # In a process of its own, since it forks.
    command = [sys.executable, "-m", "benchmarks.converter_sweep", tmp_path, "|".join(CASES), "--results", results]
    done = subprocess.run(
        [*command, "--quantize", need_llama("llama-quantize")], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert report.read_results(results) == {case: report.Outcome("equal", "", *kinds) for case, kinds in CASES.items()}


def test_the_comparison_sees_one_changed_weight_or_key(report, tmp_path):
    import gguf
    import numpy as np

    from benchmarks.converter_sweep.trial import differences
    from benchmarks.converter_sweep.upstream import summary

    def written(name, last_value, context):
        writer = gguf.GGUFWriter(tmp_path / name, "llama")
        writer.add_name(name)
        writer.add_context_length(context)
        writer.add_tensor("output.weight", np.array([[1, last_value]], np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return summary(tmp_path / name)

    expected = written("expected", 2, 512)
    assert differences(expected, written("renamed", 2, 512)) == []
    faults = differences(expected, written("changed", 3, 256))
    assert [fault.split()[0] for fault in faults] == ["output.weight", "llama.context_length"]


def test_the_page_shows_the_recorded_results(report):
    page = report.PAGE.read_text()
    assert page == report.with_results(page, report.read_results(report.RESULTS))
