"""The worked example of docs/plugins.md, found by file and by entry point."""

import re

import numpy as np
import pytest

from convlib import ConvlibError
from convlib.tasks import convert
from tests.support.builds import ROOT, contents, run
from tests.support.models import make_llama

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]


def test_the_example_works_by_file_and_by_entry_point(tmp_path):
    weights = make_llama(tmp_path / "model")
    (tmp_path / "raw.py").write_text(EXAMPLE)
    run("convlib", "convert", "model", "--to", "raw.py:Raw", "--column-major", "-o", "out/raw", cwd=tmp_path)
    expected = b"".join(weights[n].astype(np.float32).T.tobytes() for n in sorted(weights) if ".1." in n)
    assert (tmp_path / "out/raw/1.raw").read_bytes() == expected

    (package := tmp_path / "raw-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: raw\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[convlib.targets]\nraw = raw:Raw\n")
    run("convlib", "convert", "model", "--to", "raw", "--column-major", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert contents(tmp_path / "out/model-raw")["1.raw"] == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Raw(Target)", "class Raw", "not a subclass"),
        ("class Raw(Target)", "class Raw(", "failed to load: SyntaxError"),
        ('"shapes.json"', '"../shapes.json"', "not a plain path inside"),
        ('"shapes.json"', '"rest.raw"', "rest.raw twice"),
    ],
)
def test_a_faulty_plugin_gets_one_line(tmp_path, old, new, message):
    make_llama(tmp_path / "model")
    (tmp_path / "raw.py").write_text(EXAMPLE.replace(old, new))
    with pytest.raises(ConvlibError, match=message):
        convert(tmp_path / "model", f"{tmp_path}/raw.py:Raw", output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_cap_that_is_set_holds_for_planning(tmp_path):
    make_llama(tmp_path / "model")
    greedy = "\n\nclass Greedy(Raw):\n    def planning_memory(self, model, options):\n        return 600 << 20\n"
    (tmp_path / "raw.py").write_text(EXAMPLE + greedy)
    arguments = (tmp_path / "model", f"{tmp_path}/raw.py:Greedy")
    with pytest.raises(ConvlibError, match="Set memory to 600M"):
        convert(*arguments, output=tmp_path / "out", memory="512M")
    assert convert(*arguments, output=tmp_path / "out", memory="600M")[0].built
    assert convert(*arguments, output=tmp_path / "unset")[0].built
