"""Shows the library's log: as bars on a terminal where rich is installed, or as plain lines."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ehrpipe.cli.terminal import show
from ehrpipe.progress import Meter
from ehrpipe.report.formatting import visible


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._started = time.monotonic()

    def line(self, record: logging.LogRecord) -> str:
        return f"[{time.monotonic() - self._started:5.1f}s] {record.getMessage()}"

    def emit(self, record: logging.LogRecord) -> None:
        show(self.line(record), error=True)


class _Bars(_Lines):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        self.setLevel(logging.DEBUG)
        self._tasks: dict[int, progress.TaskID] = {}
        self._bars = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )

    def emit(self, record: logging.LogRecord) -> None:
        meter = getattr(record, "meter", None)
        if isinstance(meter, Meter):
            self._draw(meter)
        elif record.levelno >= logging.INFO:
            self._bars.console.out(visible(self.line(record)), highlight=False)

    def _draw(self, meter: Meter) -> None:
        text = visible(str(meter))
        if id(meter) not in self._tasks:
            self._tasks[id(meter)] = self._bars.add_task(text, total=meter.total)
            self._bars.start()
        self._bars.update(self._tasks[id(meter)], completed=meter.done, description=text)
        if meter.finished:
            self._bars.remove_task(self._tasks.pop(id(meter)))
        if not self._tasks:
            self._bars.stop()

    def close(self) -> None:
        self._bars.stop()  # gives the cursor back
        super().close()


@contextmanager
def showing_progress() -> Iterator[None]:
    handler = _Lines()
    if sys.stderr.isatty():
        with suppress(ImportError):
            handler = _Bars()
    logger = logging.getLogger("ehrpipe")
    level, propagate = logger.level, logger.propagate
    logger.setLevel(handler.level)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()
