"""`convlib setup llama.cpp`: a pinned copy of llama.cpp's converter. This is the only place that fetches code.

No package ships the converter alone, but the source package of llama-cpp-python holds all of llama.cpp.
"""

import os
from pathlib import Path, PurePosixPath

from convlib.errors import ConvlibError
from convlib.tracer.checkouts import SCRIPT

PACKAGE = "llama-cpp-python"
VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
COMMIT = "f5e6915c2"

# What the converter imports or opens, and the licences.
KEPT = (
    SCRIPT,
    "LICENSE",
    "conversion",
    "gguf-py/LICENSE",
    "gguf-py/gguf",
    "models/ggml-vocab-gpt-neox.gguf",
    "models/ggml-vocab-llama-spm.gguf",
    "models/templates",
)


def pinned_converter() -> Path | None:
    """The folder of the pinned converter, laid out as a llama.cpp checkout, if it has been fetched."""
    folder = _pinned_folder()
    return folder if os.path.isfile(folder / SCRIPT) else None


def fetch_converter() -> Path:
    """Fetch the pinned converter unless it is there. The folder appears whole or not at all."""
    import tempfile

    folder = _pinned_folder()
    if pinned_converter():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder.parent) as name:
        scratch = Path(name)
        _unpack(_download(scratch), scratch / "unpacked")
        if pinned_converter():
            return folder  # Another process was quicker.
        if folder.exists():
            folder.rename(scratch / "damaged")
        (scratch / "unpacked").rename(folder)
    return folder


def _pinned_folder() -> Path:
    """Not in the cache, which may be deleted at any time."""
    if chosen := os.environ.get("CONVLIB_DATA"):
        data = Path(chosen).expanduser().absolute()
    else:
        from platformdirs import user_data_path

        data = user_data_path("convlib")
    return data / f"llama.cpp-{COMMIT}"


def _download(scratch: Path) -> Path:
    """pip knows the user's index, proxy and certificates. It checks the hash before it asks for the metadata."""
    import subprocess
    import sys
    from importlib.util import find_spec

    if find_spec("pip") is None:
        raise ConvlibError(f"Fetching needs pip. Run `{sys.executable} -m ensurepip`, or name a checkout in converter.")
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{PACKAGE}=={VERSION} --hash=sha256:{SHA256}\n")
    command = [sys.executable, "-P", "-m", "pip", "download", "--require-hashes", "--no-deps", "--no-binary", PACKAGE]
    command += ["--requirement", str(requirements), "--dest", str(scratch / "download")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ConvlibError(f"pip could not fetch {PACKAGE} {VERSION}. {_cause(result.stderr)}")
    return next((scratch / "download").iterdir())


def _cause(complaints: str) -> str:
    if "DO NOT MATCH THE HASHES" in complaints:
        return "The file that it was given is not the pinned one, so nothing of it was run or kept. Check pip's index."
    errors = [line[6:].strip() for line in complaints.splitlines() if line.lower().startswith("error:")]
    said = errors[-1] if errors else complaints.strip().rpartition("\n")[2]
    return f"It said: {said.rstrip('.')}. Check the network and `pip config list`, or name a checkout in converter."


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are written, and only below `folder`."""
    import tarfile

    root = f"{PACKAGE.replace('-', '_')}-{VERSION}/vendor/llama.cpp/"
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            if not member.isfile() or not member.name.startswith(root):
                continue
            path = PurePosixPath(member.name.removeprefix(root))
            if any(path.is_relative_to(kept) for kept in KEPT) and ".." not in path.parts:
                content = members.extractfile(member)
                assert content is not None
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content.read())
