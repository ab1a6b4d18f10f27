"""Great Expectations runs in the command's own process."""

from collections.abc import Iterator
from contextlib import contextmanager

from ehrpipe.schemas.lean_import import without_connectors


@contextmanager
def in_second_process() -> Iterator[None]:
    without_connectors()
    yield


def start_second_process() -> None:
    pass
