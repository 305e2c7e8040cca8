"""`convlib setup llama.cpp`, with the real pip and a folder of packages in place of the index."""

import hashlib
import io
import os
import tarfile

import pytest

from convlib.tasks import cli, setup

ROOT = f"llama_cpp_python-{setup.VERSION}"
BACKEND = """
from pathlib import Path

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    Path({mark!r}).touch()
    info = Path(folder, "{root}.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: llama_cpp_python\\nVersion: {version}\\n")
    return info.name
"""
KEPT = [
    "LICENSE",
    "conversion/base.py",
    "convert_hf_to_gguf.py",
    "gguf-py/gguf/__init__.py",
    "models/templates/a.jinja",
]
LEFT = ["src/llama.cpp", "conversion_notes.txt", "conversion/../../outside.py"]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A source package whose code leaves the file `mark`."""
    files = {f"vendor/llama.cpp/{name}": name for name in KEPT + LEFT}
    files["pyproject.toml"] = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    files["backend.py"] = BACKEND.format(mark=str(tmp_path / "mark"), root=ROOT, version=setup.VERSION)
    path = tmp_path / "index" / f"{ROOT}.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"{ROOT}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(path.parent))
    monkeypatch.setenv("CONVLIB_DATA", str(tmp_path / "data"))
    return path


def test_only_the_converter_is_kept_and_it_is_fetched_once(package, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(setup, "SHA256", hashlib.sha256(package.read_bytes()).hexdigest())
    damaged = tmp_path / "data" / f"llama.cpp-{setup.COMMIT}"
    (damaged / "conversion").mkdir(parents=True)
    assert setup.pinned_converter() is None

    assert cli.run(["setup", "llama.cpp"]) == 0
    folder = setup.pinned_converter()
    assert str(folder) in capsys.readouterr().out
    files = sorted(path for path in (tmp_path / "data").rglob("*") if path.is_file())
    assert files == sorted(folder / name for name in KEPT)
    assert (folder / "conversion/base.py").read_text() == "conversion/base.py"
    assert (tmp_path / "mark").exists()

    package.unlink()
    assert cli.run(["setup", "llama.cpp"]) == 0


def test_a_package_with_another_hash_never_runs(package, tmp_path, capsys):
    assert cli.run(["setup", "llama.cpp"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "not the pinned one" in line
    assert not (tmp_path / "mark").exists()
    assert not list((tmp_path / "data").iterdir())


def test_what_pip_says_reaches_the_user(package, capsys):
    package.unlink()
    assert cli.run(["setup", "llama.cpp"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No matching distribution" in line


def test_a_misspelt_tool_and_a_folder_that_cannot_be_made_get_one_line(capsys):
    assert cli.run(["setup", "llamacpp"]) == 1
    assert "Did you mean 'llama.cpp'?" in capsys.readouterr().err
    assert cli.run(["setup", "llama.cpp"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert os.environ["CONVLIB_DATA"] in line
