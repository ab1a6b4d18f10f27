"""Libraries that only some sources need. Each comes with an extra of the package."""

from collections.abc import Iterator
from contextlib import contextmanager

from ehrpipe.errors import UsageError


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
