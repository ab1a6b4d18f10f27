"""Great Expectations runs in the command's own process."""

from collections.abc import Iterator
from contextlib import contextmanager

from ehrpipe.schemas.lean_import import in_own_process


@contextmanager
def in_second_process() -> Iterator[None]:
    in_own_process()
    yield


def start_second_process() -> None:
    pass
