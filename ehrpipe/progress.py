"""Progress of long work, told through `logging` so that the host decides how it is shown."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_BAR_SECONDS = 0.1  # between the DEBUG records, from which a terminal draws a bar
_LINE_SECONDS = 30  # between the INFO records, which a pipe or a log file keeps


@dataclass
class Meter:
    """Each record of this logger carries one as `record.meter`."""

    title: str
    unit: str
    total: int | None
    done: int = 0
    finished: bool = False

    def __str__(self) -> str:
        share = "" if self.total is None else f" of {self.total:,}"
        return f"{self.title}: {self.done:,}{share} {self.unit}"


@contextmanager
def progress(title: str, unit: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount of work that has just been done."""
    meter = Meter(title, unit, total)
    last_bar = last_line = time.monotonic()

    def tell(level: int) -> None:
        logger.log(level, "%s", str(meter), extra={"meter": meter})

    def advance(amount: int) -> None:
        nonlocal last_bar, last_line
        meter.done += amount
        now = time.monotonic()
        if now - last_line >= _LINE_SECONDS:
            last_bar = last_line = now
            tell(logging.INFO)
        elif now - last_bar >= _BAR_SECONDS:
            last_bar = now
            tell(logging.DEBUG)

    tell(logging.DEBUG)
    try:
        yield advance
    finally:
        meter.finished = True
        tell(logging.DEBUG)
