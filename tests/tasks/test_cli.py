"""The `convlib` command."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import time

import pytest

from convlib.tasks import cli, convert
from tests.support.builds import command, computed, contents, run
from tests.support.models import make_llama, random_weights, save_checkpoint


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_llama(tmp_path / "model")
    return tmp_path


@pytest.mark.parametrize(
    ("peer", "ours"),
    [
        ("-q", "--bits 4"),
        ("-q --q-bits 6 --q-group-size 32 --dtype float16", "--bits 6 --group-size 32 --dtype float16"),
        ("-q --q-mode mxfp8", "--mode mxfp8"),
        ("-q --quant-predicate mixed_3_6", "--preset mixed_3_6"),
        ("-d", ""),
    ],
)
def test_the_peers_flags_mean_what_ours_do(here, peer, ours):
    assert cli.run(f"convert --hf-path model {peer}".split()) == 0
    assert cli.run(f"convert model -o ours {ours}".split()) == 0
    theirs, expected = contents(here / "mlx_model"), contents(here / "ours")
    assert all(theirs[name] == expected[name] for name in ("model.safetensors", "config.json"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convrt model", "Did you mean 'convert'"),
        ("convert model --bitz 4", "Did you mean '--bits'"),
        ("convert model --to gguf --bits 4", "for the gguf target"),
        ("convert model --bits", "expected at least one"),
        ("convert", "`source` is missing"),
        ("convert --bits 4 model", "Put SOURCE before --bits"),
        ("convert model --source other", "given twice"),
        ("convert model other", "nexpected argument"),
        ("convert model --q-bits 8", "only with -q"),
        ("convert model -q -d", "Keep one"),
        ("convert model -o model/config.json", "not a folder"),
        ("convert model -o model/config.json/below", "Not a directory"),
        ("build tiny", "no recipes.toml"),
    ],
)
def test_a_mistake_gets_one_line(here, capsys, arguments, message):
    assert cli.run(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_dry_run_writes_nothing_and_gives_exact_sizes(here):
    printed = run("convlib", "convert", "model", "--bits", "4", "--dry-run")
    assert not (here / "out").exists()
    planned = {name: int(size.replace(",", "")) for name, size in re.findall(r"build +(\S+) +([\d,]+) ", printed)}
    built = contents(convert("model", bits=4)[0].output)
    assert planned == {name: len(data) for name, data in built.items() if name != "conversion.json"}
    assert " build " not in run("convlib", "convert", "model", "--bits", "4", "--dry-run")


def test_a_terminal_gets_a_bar_with_bytes_and_rate(here):
    ours, theirs = pty.openpty()
    arguments = command("convlib", "convert", "model", "--to", "safetensors")
    with subprocess.Popen(arguments, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert re.search(r"━.*[\d.]+/[\d.]+ [KM]iB", shown.decode()) and b"built" in shown


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_a_build_and_keeps_finished_work(tmp_path, number):
    weights = random_weights({f"layers.{n}.weight": (64, 256) for n in range(400)})
    source, output = save_checkpoint(tmp_path / "model", weights, {"model_type": "none"}), tmp_path / "out"
    arguments = command("convlib", "convert", source, "--to", "safetensors", "--shard-size", "40K", "-o", output)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        while len(list(output.glob(".convlib/staged/*.json"))) < 5 and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(number)
        errors = process.communicate()[1]
    assert process.returncode in (128 + number, -signal.SIGKILL) and "Traceback" not in errors
    with computed() as names:
        convert(source, "safetensors", shard_size="40K", output=output)
    assert 0 < len(names) <= len(weights) - 4
    convert(source, "safetensors", shard_size="40K", output=tmp_path / "clean")
    assert contents(output) == contents(tmp_path / "clean")


def test_many_shards_are_traced_and_built_with_256_open_files(tmp_path):
    make_llama(tmp_path / "model", shards=300, num_hidden_layers=34, hidden_size=64, intermediate_size=64, head_dim=8)
    arguments = command("convlib", "convert", "model", "--bits", "4", "--shard-size", "1K", "-o", "out")
    subprocess.run(["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *arguments], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 256
