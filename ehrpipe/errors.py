"""Errors that a user can act on. Each names the place, the problem and the remedy.

No message may hold a subject ID or a cell value other than a code or a unit.
"""

import errno
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class EhrpipeError(Exception):
    """Printed without a traceback; the process ends with `exit_code`."""

    exit_code = 1


class UsageError(EhrpipeError):
    """The command, the config or the mapping is wrong."""

    exit_code = 2


class ConnectionLostError(EhrpipeError):
    """A database or a bucket did not answer, or hung up. Trying again may help."""


class DataError(EhrpipeError):
    """The data failed validation. Trying again will not help."""

    exit_code = 3


class DamagedOutputError(EhrpipeError):
    """A stored output no longer matches its manifest."""

    exit_code = 4


def without_values(error: Exception, doing: str) -> Exception:
    """An error that is safe to log and store. Libraries quote cells in theirs."""
    if os.environ.get("EHRPIPE_DEBUG") == "1":
        return error
    if isinstance(error, EhrpipeError):
        return type(error)(str(error))
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left on device" in str(error):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, os.strerror(error.errno), error.filename)
    if isinstance(error, MemoryError):
        return UsageError(f"{doing}: out of memory. Raise execution.partitions.")
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
    return EhrpipeError(
        f"{doing}: {type(error).__name__} at {' > '.join(places[-10:])}. This is a fault in "
        "ehrpipe; please report it. Its message is withheld because it may quote patient data."
    )


def explain(error: Exception) -> EhrpipeError:
    """An error that `without_values` gave, as the user is told of it."""
    if isinstance(error, EhrpipeError):
        return error
    if not isinstance(error, OSError):
        return EhrpipeError(type(error).__name__)
    if error.errno == errno.ENOSPC:
        problem = "The disk is full. Free some space (`ehrpipe clean` may help)"
    else:
        problem = f"{error.filename or 'A file'}: {error.strerror}. Correct that"
    return UsageError(f"{problem} and run the same command again.")


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around the import of a driver."""
    try:
        yield
    except ImportError:
        raise UsageError(
            f"{purpose} needs a library that is not installed. In ehrpipe's folder, run: "
            f'pip install ".[{extra}]"'
        ) from None
