"""Ranged reads, with huggingface_hub's session and token. A reply is what was asked for, or fails."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from threading import Lock
from typing import Any

import httpx2
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff

from convlib.sources.hub.client import AGENT, RETRIES, asking
from convlib.sources.hub.connections import BLOCK, run_all
from convlib.sources.hub.repository import Remote

# The library waits out 429 and 5xx for as long as the Hub asks. If it also retried a failed connection, it would close
# the session under the other threads.
PATIENCE: dict[str, Any] = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT, "retry_on_exceptions": ()}

# Where each file's bytes are. Going straight there spares the Hub's rate limit, which would count every range.
_locations: dict[str, str] = {}
_locks: dict[str, Lock] = {}


class _WrongReply(ValueError):
    pass


def fetch_runs(remote: Remote, runs: list[tuple[int, memoryview]]) -> None:
    """Fill each buffer from its offset. Many runs, or long ones, are fetched side by side."""

    def fill(offset: int, block: memoryview) -> None:
        def put(at: int, chunk: bytes) -> None:
            block[at : at + len(chunk)] = chunk

        fetch(remote, offset, len(block), put)

    blocks = [(offset + at, run[at : at + BLOCK]) for offset, run in runs for at in range(0, len(run), BLOCK)]
    run_all([partial(fill, *block) for block in blocks])


def fetch(remote: Remote, offset: int, size: int, put: Callable[[int, bytes], None]) -> None:
    """Put each chunk of a range at its place within it. After a dropped connection, only the rest is asked for."""
    filled = failures = 0
    with asking(remote):
        while filled < size:
            before = filled
            try:
                for chunk in _chunks(remote, offset + filled, offset + size):
                    put(filled, chunk)
                    filled += len(chunk)
            except (httpx2.RequestError, _WrongReply) as error:
                # A broken connection has given good bytes so far. A reply that ends in the wrong place may not have.
                if isinstance(error, _WrongReply) or filled == size:
                    filled = before
                failures = 0 if filled > before else failures + 1
                if failures > RETRIES:
                    raise
                # The first retry is at once, since the usual cause is a signature that has expired.
                time.sleep(2 ** (failures - 2) if failures > 1 else 0)


def _locate(remote: Remote) -> str:
    """Ask by HEAD and with no Range, since storage may bind its signature to the range that was asked for."""
    with _locks.setdefault(remote.url, Lock()):
        if remote.url not in _locations:
            response = http_backoff("HEAD", remote.url, headers=_headers(remote, remote.url), **PATIENCE)
            # Storage may well refuse a HEAD. Only its address is wanted.
            if remote.repository.serves(str(response.url)):
                hf_raise_for_status(response)
            _locations[remote.url] = str(response.url)
        return _locations[remote.url]


def _chunks(remote: Remote, start: int, stop: int) -> Iterator[bytes]:
    location = _locate(remote)
    headers = _headers(remote, location) | {"Range": f"bytes={start}-{stop - 1}"}
    with http_stream_backoff("GET", location, headers=headers, **PATIENCE) as response:
        if not response.is_success:
            with _locks[remote.url]:
                if _locations.get(remote.url) == location:
                    del _locations[remote.url]
            raise _WrongReply(f"{response.url.host} answers {response.status_code}")
        if not _is_range(response, remote, start, stop):
            raise _WrongReply(f"the reply is not the range {start}-{stop - 1} of {remote.size} bytes")
        for chunk in response.iter_raw():
            start += len(chunk)
            if start > stop:
                raise _WrongReply("the reply is too long")
            yield chunk
    if start < stop:
        raise _WrongReply("the reply is too short")


def _headers(remote: Remote, url: str) -> dict[str, str]:
    token = None if remote.repository.serves(url) else False
    return build_hf_headers(token=token, **AGENT) | {"Accept-Encoding": "identity"}


def _is_range(response: httpx2.Response, remote: Remote, start: int, stop: int) -> bool:
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return False
    if response.headers.get("Content-Length", str(stop - start)) != str(stop - start):
        return False
    if response.status_code == 200:
        return stop - start == remote.size
    stated = response.headers.get("Content-Range")
    return response.status_code == 206 and stated == f"bytes {start}-{stop - 1}/{remote.size}"
