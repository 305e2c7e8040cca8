"""Builds in other processes: convlib's own command line, and a real Dask cluster on loopback."""

import json
import os
import subprocess
import time
from contextlib import contextmanager

from tests.support.builds import command


def until(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def finished_pieces(output):
    """The receipts of staged pieces."""
    return list(output.glob(".convlib/staged/*.json"))


@contextmanager
def converting(*arguments):
    """`convlib convert` in the background. It is killed at the exit."""
    process = subprocess.Popen(
        command("convlib", "convert", *arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


class Cluster:
    """A scheduler, and workers of one thread each, started with the `dask` command."""

    def __init__(self, folder):
        self.folder, self.processes, self.workers = folder, [], {}
        announcement = folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", announcement)
        until(lambda: announcement.exists() and announcement.read_text().rstrip().endswith("}"))
        self.address = json.loads(announcement.read_text())["address"]

    def add_workers(self, *names, **environment):
        from distributed import Client

        options = ["--nthreads", "1", "--no-nanny", "--local-directory", self.folder]
        for name in names:
            self.workers[name] = self._start("worker", self.address, "--name", name, *options, **environment)
        with Client(self.address, set_as_default=False) as client:
            until(lambda: set(names) <= {each["name"] for each in client.scheduler_info(-1)["workers"].values()})

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def _start(self, *arguments, **environment):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes.append(
            subprocess.Popen(
                command("dask", *arguments, *local), cwd=self.folder, env=os.environ | environment, **quiet
            )
        )
        return self.processes[-1]
