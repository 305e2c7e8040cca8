"""Calling huggingface_hub: silently, and with its many errors turned into ours."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

import httpx2
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from convlib import __version__
from convlib.sources.hub.refusals import refusal, unreachable
from convlib.sources.hub.repository import Remote, Repository

AGENT: dict[str, Any] = {"library_name": "convlib", "library_version": __version__}
RETRIES = 5

# The library logs each retry to the terminal. Its other users in this process keep their logs.
_silenced = ContextVar("silenced", default=False)
for _handler in logging.getLogger("huggingface_hub").handlers:
    _handler.addFilter(lambda record: not _silenced.get())


@contextmanager
def asking(asked: Repository | Remote) -> Iterator[None]:
    """Whatever the Hub or the network does wrong within it is raised as Unavailable."""
    silence = _silenced.set(True)
    try:
        yield
    # A page that is not the Hub's gives a ValueError or a KeyError, and Xet a RuntimeError.
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        # hf_hub_download wraps the failure of its first request in one of these two.
        wrapped = error.__cause__ if type(error) in (LocalEntryNotFoundError, ValueError) else None
        raise _translated(asked, wrapped or error) from None
    finally:
        _silenced.reset(silence)


def ask_commit(repository: Repository, patient: bool) -> str:
    """Every run on a branch asks this, so it does without HfApi, which takes 0.08 s more to import."""
    revision = quote(repository.revision, safe="")
    with asking(repository):
        response = http_backoff(
            "GET",
            f"{repository.endpoint}/api/models/{repository.name}/revision/{revision}?expand=sha",
            headers=build_hf_headers(**AGENT),
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
            max_retries=RETRIES if patient else 0,
            retry_on_exceptions=(httpx2.ReadError, httpx2.RemoteProtocolError),
        )
        hf_raise_for_status(response)
        return str(response.json()["sha"])


def ask_files(repository: Repository, commit: str) -> list[tuple[str, int, str]]:
    """The path, size and digest of each file."""
    from huggingface_hub import HfApi, RepoFile

    with asking(repository):
        tree = HfApi(repository.endpoint, **AGENT).list_repo_tree(repository.name, revision=commit, recursive=True)
        files = (item for item in tree if isinstance(item, RepoFile))
        return [(str(file.path), int(file.size), str(file.lfs.sha256 if file.lfs else file.blob_id)) for file in files]


def _translated(asked: Repository | Remote, error: BaseException) -> BaseException:
    repository = asked.repository if isinstance(asked, Remote) else asked
    if isinstance(error, HfHubHTTPError):
        url, status = error.response.url, error.response.status_code
        # The storage behind a redirect knows no tokens or repositories, so its refusals say nothing of them.
        if status in (401, 403, 404) and repository.serves(str(url)):
            return refusal(asked, status, error.response.headers.get("X-Error-Code"))
        return unreachable(asked, f"{url.host} answers {status}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        # The fault is this machine's, such as a full disk.
        return error
    detail = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return unreachable(asked, detail if isinstance(asked, Remote) else f"{asked.endpoint} cannot be reached ({detail})")
