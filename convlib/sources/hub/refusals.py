"""What to tell the user when the Hub says no, or nothing."""

from convlib.errors import ConvlibError
from convlib.sources.hub.repository import Remote, Repository

LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Unavailable(ConvlibError):
    """The Hub gave no answer, or refused. What is on this machine may do instead."""

    cause = "The Hub refuses it (it may be gone, or need another token)"
    """A clause, for the note that says so."""


def unreachable(asked: Repository | Remote, cause: str) -> Unavailable:
    if isinstance(asked, Remote):
        message = f"could not be fetched: {cause}. Run again when the Hub can be reached; finished work is kept."
    else:
        message = (
            f"is not a folder or file here, nor in the Hub's cache, and {cause}. Check the spelling, or go online."
        )
    error = Unavailable(f"{asked} {message}")
    error.cause = cause
    return error


def refusal(asked: Repository | Remote, status: int, code: str | None) -> Unavailable:
    """`code` is the Hub's X-Error-Code."""
    repository = asked.repository if isinstance(asked, Remote) else asked
    page = f"{repository.endpoint}/{repository}"
    if code == "GatedRepo":
        return Unavailable(f"{repository} is gated. Ask for access at {page}, then {LOG_IN}.")
    if code in ("RevisionNotFound", "EntryNotFound"):
        missing = f"file {asked.path!r}" if isinstance(asked, Remote) else f"revision {asked.revision!r}"
        return Unavailable(f"{repository} has no {missing}. Check `revision` against {page}.")
    if status == 403:
        return Unavailable(
            f"{repository} is not a folder or file here, and the Hub forbids access to it (403). "
            f"Check at {page} that your token may read it, then {LOG_IN}."
        )
    # The Hub answers 401 for a repository that does not exist, so as not to give private ones away.
    return Unavailable(
        f"{repository} is not a folder or file here, and the Hub shows no such model ({status}). "
        f"Check the spelling; if it is private or your token has expired, {LOG_IN}."
    )
