"""What to tell the user when the Hub says no."""

from convlib.errors import ConvlibError
from convlib.sources.hub.repository import Repository

LOG_IN = "run `hf auth login` or set HF_TOKEN"


class Unreachable(Exception):
    """The Hub gave no answer, so what is on this machine has to do. The message is a clause."""


def refusal(repository: Repository, subject: str, status: int, code: str | None) -> Exception:
    """`subject` is the revision or file that was asked for, and `code` the Hub's X-Error-Code."""
    name, page = repository.name, f"{repository.endpoint}/{repository.name}"
    if code == "GatedRepo":
        return ConvlibError(f"{name} is gated. Ask for access at {page}, then {LOG_IN}.")
    if code in ("RevisionNotFound", "EntryNotFound"):
        kind = "revision" if code == "RevisionNotFound" else "file"
        return ConvlibError(f"{name} has no {kind} {subject!r}. Check `revision` against {page}.")
    # The Hub answers 401 for a repository that does not exist, so as not to give private ones away.
    if status in (401, 404):
        return ConvlibError(
            f"{name} is not a folder or file here, and the Hub shows no such model at {subject!r} ({status}). "
            f"Check the spelling; if it is private or your token has expired, {LOG_IN}."
        )
    if status == 403:
        return ConvlibError(
            f"{name} is not a folder or file here, and the Hub forbids access to it at {subject!r} (403). "
            f"Check at {page} that your token may read it, then {LOG_IN}."
        )
    return Unreachable(f"{repository.endpoint} answers {status}")
