"""What the last release wrote and documented still works. Its code comes from the repository's history."""

import io
import re
import subprocess
import sys
import tarfile

import pytest

from convlib.tasks import cli, convert
from tests.support.adapters import lora_pairs, save_adapter
from tests.support.builds import ROOT, contents, stamps
from tests.support.models import make_llama

RELEASE = "977eba4"
RECIPES = {
    "mlx": {"bits": 4},
    "gguf": {"quant": "Q8_0"},
    "safetensors": {"adapters": "adapter", "shard_size": "500K"},
    "llm2vec": {"adapters": "adapter", "branch_adapter": "adapter", "provenance": "embedded"},
    "raw.py:Raw": {"column_major": True},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "convlib", "tasks", "docs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone that has the commit {RELEASE}")
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("project")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    (code / "tasks").rename(code / "convlib/tasks")
    (folder / "raw.py").write_text(re.search(r"```python\n(.*?)```", (code / "docs/plugins.md").read_text(), re.S)[1])
    weights = make_llama(folder / "model")
    save_adapter(folder / "adapter", lora_pairs({name: array.shape for name, array in weights.items()}))
    script = (
        "import convlib.build; from convlib.tasks import convert\n"
        f"for target, keys in {RECIPES!r}.items(): convert('model', target, output=f'out/{{target}}', **keys)"
    )
    environment = {"PYTHONPATH": str(code), "CONVLIB_CACHE": str(code / "cache")}
    subprocess.run([sys.executable, "-c", script], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("target", RECIPES)
def test_an_output_of_the_release_verifies_stays_up_to_date_and_is_still_ours(project, target, monkeypatch):
    monkeypatch.chdir(project)
    output = project / "out" / target
    before = stamps(output)
    assert cli.run(["verify", str(output)]) == 0
    assert convert("model", target, output=output, **RECIPES[target])[0].built == []
    assert stamps(output) == before
    (fresh,) = convert("model", target, output=f"fresh/{target}", **RECIPES[target])
    assert contents(fresh.output) == contents(output)
    (output / ".convlib/owner.json").unlink()
    changed = (
        {"quant": "Q8_0"}
        if target == "llm2vec"
        else {"dtype": "float16", **({"rules": "attn_v=keep"} if target == "gguf" else {})}
    )
    assert convert("model", target, output=output, **RECIPES[target], **changed)[0].replaced
