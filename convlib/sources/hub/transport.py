"""Requests to the Hub, with huggingface_hub's session and token. A reply is what was asked for, or fails."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, http_stream_backoff

from convlib import __version__
from convlib.errors import ConvlibError
from convlib.sources.hub.refusals import Unreachable, refusal
from convlib.sources.hub.repository import Remote, Repository

RETRIES = 5
FIRST_PAUSE = 1.0
LONGEST_PAUSE = 8.0

# Where the Hub last sent us for each file. Going straight there spares its rate limit, which counts every range.
_signed_urls: dict[str, httpx2.URL] = {}


class _WrongReply(Exception):
    pass


def get_pages(repository: Repository, url: str, revision: str, patient: bool) -> Iterator[Any]:
    """Each page of an API route. Unless `patient`, a busy Hub counts as unreachable."""
    retries = drops_left = RETRIES if patient else 0
    while url:
        try:
            with _ask(repository, revision, url, {}, constants.HF_HUB_ETAG_TIMEOUT, retries) as response:
                response.read()
            page = response.json()
        except (httpx2.RequestError, httpx2.InvalidURL, _WrongReply, ValueError) as error:
            if drops_left and isinstance(error, httpx2.ReadError | httpx2.RemoteProtocolError):
                drops_left -= 1
                continue
            raise Unreachable(f"{repository.endpoint} cannot be reached ({_cause(error)})") from None
        yield page
        url = response.links.get("next", {}).get("url", "")


def fetch_into(remote: Remote, offset: int, buffer: memoryview) -> None:
    def put(at: int, chunk: bytes) -> None:
        buffer[at : at + len(chunk)] = chunk

    fetch(remote, offset, len(buffer), put)


def fetch(remote: Remote, offset: int, size: int, put: Callable[[int, bytes], None]) -> None:
    """Put each chunk of a range at its place within it. After a dropped connection, only the rest is asked for."""
    filled = failures = 0
    while filled < size:
        before = filled
        try:
            with _open_range(remote, offset + filled, offset + size) as response:
                for chunk in response.iter_raw():
                    if filled + len(chunk) > size:
                        raise _WrongReply("the reply is too long")
                    put(filled, chunk)
                    filled += len(chunk)
            if filled < size:
                raise _WrongReply("the reply is too short")
        except (httpx2.RequestError, _WrongReply, Unreachable) as error:
            # A connection that breaks has given good bytes so far. A reply that ends in the wrong place may not have.
            if not isinstance(error, httpx2.RequestError) or filled == size:
                filled = before
            failures = 0 if filled > before else failures + 1
            if failures > RETRIES or isinstance(error, Unreachable):
                raise ConvlibError(
                    f"{remote} could not be fetched: {_cause(error)}. Run again when the Hub can be reached; "
                    "finished work is kept."
                ) from None
            time.sleep(min(FIRST_PAUSE * (2**failures // 2), LONGEST_PAUSE))


@contextmanager
def _open_range(remote: Remote, start: int, stop: int) -> Iterator[httpx2.Response]:
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    if signed := _signed_urls.get(remote.url):
        try:
            with get_session().stream("GET", signed, headers=headers, timeout=timeout) as response:
                if _is_range(response, remote, start, stop):
                    yield response
                    return
        except httpx2.RequestError:
            _signed_urls.pop(remote.url, None)
            raise
        # Signatures expire.
        _signed_urls.pop(remote.url, None)
    with _ask(remote.repository, remote.path, remote.url, headers, timeout, RETRIES) as response:
        if not _is_range(response, remote, start, stop):
            raise _WrongReply(f"the reply is not the range {start}-{stop - 1} of {remote.size} bytes")
        if response.url.netloc != httpx2.URL(remote.url).netloc:
            _signed_urls[remote.url] = response.url
        yield response


def _is_range(response: httpx2.Response, remote: Remote, start: int, stop: int) -> bool:
    if response.headers.get("Content-Encoding", "identity") != "identity":
        return False
    if response.headers.get("Content-Length", str(stop - start)) != str(stop - start):
        return False
    if response.status_code == 200:
        return stop - start == remote.size
    stated = response.headers.get("Content-Range")
    return response.status_code == 206 and stated == f"bytes {start}-{stop - 1}/{remote.size}"


@contextmanager
def _ask(
    repository: Repository, subject: str, url: str, headers: dict[str, str], timeout: float, retries: int
) -> Iterator[httpx2.Response]:
    """A successful response. huggingface_hub waits out 429 and 5xx for as long as the Hub asks."""
    try:
        with http_stream_backoff(
            "GET",
            url,
            headers=build_hf_headers(library_name="convlib", library_version=__version__) | headers,
            timeout=timeout,
            max_retries=retries,
            base_wait_time=FIRST_PAUSE,
            max_wait_time=LONGEST_PAUSE,
            # On a failed connection it would close the session under the other threads.
            retry_on_exceptions=(),
            **({} if retries else {"retry_on_status_codes": ()}),
        ) as response:
            if not response.is_success:
                # The storage behind a redirect knows no tokens or repositories, so its refusals are worth a retry.
                if response.url.netloc != httpx2.URL(url).netloc:
                    raise _WrongReply(f"{response.url.host} answered {response.status_code}")
                raise refusal(repository, subject, response.status_code, response.headers.get("X-Error-Code"))
            yield response
    except HfHubHTTPError as error:
        raise refusal(repository, subject, error.response.status_code, None) from None
    except OfflineModeIsEnabled:
        raise Unreachable("HF_HUB_OFFLINE is set") from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
