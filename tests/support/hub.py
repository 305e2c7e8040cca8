"""A stand-in for the Hub on loopback, with a bandwidth limit and faults to order.

As on the real one, the API is paged, and weights are redirected to signed URLs on another port. A URL that was
asked for with a Range serves that range alone.
"""

import hashlib
import json
import re
import select
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 4
CHUNK = 256 << 10
WEIGHTS = (".safetensors", ".gguf")


@dataclass(frozen=True)
class Request:
    on_storage: bool
    path: str
    token: str | None
    method: str
    range: str | None


class StandInHub:
    name = "acme/tiny"

    def __init__(self):
        self.commits, self.branches, self.blobs = {}, {}, {}
        self.requests = []
        self.sent = []
        """File name, start and stop of every run of weight bytes that went out."""
        self.faults = []
        """Each is spent on one request for weights: a status, or the name of a bad reply."""
        self.hang_ups = 0
        """How many requests of any kind get no answer."""
        self.refusal = None
        """A status and X-Error-Code for every request."""
        self.token = None
        """If set, the repository is gated."""
        self.signature = 0
        self.offers_xet = False
        """Xet gets as far as asking how to put a file together, and that reply stalls."""
        self.rate = None
        """Bytes a second, over all connections."""
        self.latency = 0.0
        self.hold = lambda name, start: False
        """While it is true, the reply for those bytes stalls."""
        self._next_free, self._lock, self._closed = 0.0, threading.Lock(), False
        self._servers = [_Server(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self.storage_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def publish(self, folder, branch="main"):
        """Serve a folder, which must not change afterwards. Returns its commit."""
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        entries = {name: _entry(name, path) for name, path in files.items()}
        commit = hashlib.sha1(repr(entries).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = entries, commit
        self.blobs |= {(commit, name): path for name, path in files.items()}
        return commit

    def environment(self, home):
        """The variables that send a process here, with empty caches and a token that is worth nothing."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home) / "hub"),
            "HF_TOKEN": "hf_stand_in",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    @property
    def bytes_sent(self):
        return sum(stop - start for _, start, stop in self.sent)

    def close(self):
        if not self._closed:
            self._closed = True
            for server in self._servers:
                server.shutdown()
                server.server_close()

    def pace(self, size):
        if self.rate:
            with self._lock:
                due = self._next_free = max(self._next_free, time.monotonic() - 0.02) + size / self.rate
            time.sleep(max(0, due - time.monotonic()))


def _entry(name, path):
    size = path.stat().st_size
    entry = {"type": "file", "path": name, "size": size}
    if not name.endswith(WEIGHTS):
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % size + path.read_bytes()).hexdigest()}
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return entry | {"oid": "0" * 40, "lfs": {"oid": digest, "size": size, "pointerSize": 130}}


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        if hub._closed or hub.hang_ups:
            hub.hang_ups -= 1
            raise ConnectionError
        query, on_storage = parse_qs(url.query), hub.storage_url.endswith(f":{self.server.server_port}")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        wanted = self.headers["Range"]
        hub.requests.append(Request(on_storage, url.path, token, self.command, wanted))
        time.sleep(hub.latency)
        admitted = hub.token in (None, token)
        if hub.refusal:
            self.reply(hub.refusal[0], {"X-Error-Code": hub.refusal[1]})
        elif "/reconstructions/" in url.path:
            while not hub._closed:
                time.sleep(0.01)
        elif url.path == "/xet-token":
            access = {"X-Xet-Access-Token": "none", "X-Xet-Token-Expiration": 1 << 32}
            self.reply(200, access | {"X-Xet-Cas-Url": hub.storage_url})
        elif on_storage and (query["signature"] != [str(hub.signature)] or query.get("range", [wanted]) != [wanted]):
            self.reply(403)
        elif on_storage:
            self.send_file(hub, *unquote(url.path)[1:].split("/", 1))
        elif match := re.fullmatch(f"/api/models/{hub.name}(?:/(revision|tree)/([^/]+))?", url.path):
            self.send_api(hub, match[1], unquote(match[2] or "main"), int(query.get("cursor", [0])[0]), admitted)
        elif not (match := re.fullmatch(f"/{hub.name}/resolve/([0-9a-f]{{40}})/(.+)", url.path)):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif not admitted:
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif lfs := hub.commits[match[1]][unquote(match[2])].get("lfs"):
            location = f"{hub.storage_url}/{match[1]}/{match[2]}?signature={hub.signature}&range={wanted or ''}"
            linked = {"X-Repo-Commit": match[1], "X-Linked-Etag": f'"{lfs["oid"]}"', "X-Linked-Size": lfs["size"]}
            if hub.offers_xet:
                linked |= {"X-Xet-Hash": lfs["oid"], "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
            self.reply(302, linked | {"Location": location})
        else:
            self.send_file(hub, match[1], unquote(match[2]))

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def send_api(self, hub, route, revision, cursor, admitted):
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if route != "tree":
            return self.reply(200, body=json.dumps({"id": hub.name, "sha": commit}).encode())
        entries = list(hub.commits[commit].values())
        if not admitted:
            entries = [each | {"lfs": each["lfs"] | {"oid": "*" * 64}} if "lfs" in each else each for each in entries]
        link = f'<{hub.url}/api/models/{hub.name}/tree/{commit}?cursor={cursor + PAGE}>; rel="next"'
        more = {"Link": link} if cursor + PAGE < len(entries) else {}
        return self.reply(200, more, json.dumps(entries[cursor : cursor + PAGE]).encode())

    def send_file(self, hub, commit, name):
        path, weights = hub.blobs[commit, name], name.endswith(WEIGHTS)
        size = path.stat().st_size
        if self.command == "HEAD":
            etag = f'"{hub.commits[commit][name]["oid"]}"'
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": size})
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        start, last = int(wanted[1]), int(wanted[2] or size - 1)
        length, fault = last + 1 - start, None
        with suppress(IndexError):
            fault = hub.faults.pop(0) if weights else None
        stated = {"Content-Range": f"bytes {start}-{last}/{size}"}
        if isinstance(fault, int):
            return self.reply(fault, {"Retry-After": 0} if fault == 429 else {})
        if fault in BAD_REPLIES:
            self.close_connection = True
            return self.reply(*BAD_REPLIES[fault](stated, length, start, size))
        if "Range" in self.headers:
            self.reply(206, stated | {"Content-Length": length})
        else:
            self.reply(200, {"Content-Length": length})
        stop = start + (length // 2 if fault == "dropped" else length)
        self.close_connection = fault == "dropped"
        with path.open("rb") as file:
            for at in range(start, stop, CHUNK):
                while weights and hub.hold(name, at) and not hub._closed:
                    # A client that waits says nothing, so this is its hanging up.
                    if select.select([self.connection], [], [], 0.01)[0]:
                        raise ConnectionError
                count = min(CHUNK, stop - at)
                hub.pace(count)
                hub.sent += [(name, at, at + count)] * weights
                self.connection.sendfile(file, at, count)
        return None


BAD_REPLIES = {
    "page": lambda stated, length, start, size: (200, {}, b"<" * length),
    "shifted": lambda stated, length, start, size: (
        (206, {"Content-Range": f"bytes {start + 1}-{start + length}/{size}"}, b"?" * length)
    ),
    "other file": lambda stated, length, start, size: (
        (206, {"Content-Range": f"bytes {start}-{start + length - 1}/{size + 1}"}, b"?" * length)
    ),
    "short": lambda stated, length, start, size: (206, stated, b"?" * (length - 1)),
    "short, unannounced": lambda stated, length, *_: (206, stated | {"Content-Length": None}, b"?" * (length - 1)),
    "long, unannounced": lambda stated, length, *_: (206, stated | {"Content-Length": None}, b"?" * (length + 1)),
    "compressed": lambda stated, length, *_: (206, stated | {"Content-Encoding": "gzip"}, b"?" * length),
    "garbled": lambda stated, length, start, size: (206, stated, b"?" * length),
}
"""Only a digest can expose the last one."""
