"""Waiting for a database: up to a deadline, and so that Ctrl-C ends the wait.

Python handles no signal while a driver waits, so each connection lives in a thread of its own.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from ehrpipe.errors import EhrpipeError, UsageError

_CANCEL_SECONDS = 3  # after which a query that cannot be cancelled is left behind


class TimedOutError(EhrpipeError):
    """No UsageError, which would be noted against one table while the next waited as long again."""

    exit_code = UsageError.exit_code


class Cancellable(Protocol):
    def cancel(self) -> None:
        """Called from another thread, to end the statement that is running."""


T = TypeVar("T")
S = TypeVar("S", bound=Cancellable)


class Link(Generic[S]):
    """A session in its thread. `name` says in an error what took too long."""

    session: S

    def __init__(self, timeout_minutes: float) -> None:
        self.minutes = timeout_minutes
        self.jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        # Unlike a pool's thread, it lets the program end while a driver still waits.
        Thread(target=self._do_jobs, daemon=True).start()

    def _do_jobs(self) -> None:
        for future, work in iter(self.jobs.get, None):
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in Polars is no Exception
                future.set_exception(error)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self.jobs.put((future := Future[T](), work))
        return future

    def result_of(self, name: str, future: Future[T], start: float) -> T:
        while (seconds := start + 60 * self.minutes - monotonic()) > 0:
            if wait([future], timeout=min(seconds, 1)).done:
                return future.result()
        raise TimedOutError(
            f"{name}: stopped after source.timeout_minutes, which is {self.minutes:g}. "
            "A query is slow, or waits for a lock that another program holds. Correct the query, "
            "end that program, or raise the setting."
        )

    def call(self, name: str, work: Callable[[S], T]) -> T:
        return self.result_of(name, self.submit(lambda: work(self.session)), monotonic())

    def stream(self, name: str, generator: Callable[[S], Iterator[T]]) -> Iterator[T]:
        """One deadline for all the items. The next is made while the last is in use."""
        start, items = monotonic(), generator(self.session)
        upcoming = self.submit(lambda: next(items, None))
        while (item := self.result_of(name, upcoming, start)) is not None:
            upcoming = self.submit(lambda: next(items, None))
            yield item

    def cancel(self) -> None:
        """Again and again, as one that comes between two statements is lost."""

        def until_idle() -> None:
            while wait([idle], timeout=0.1).not_done:
                with suppress(Exception):
                    self.session.cancel()

        idle = self.submit(lambda: None)
        canceller = Thread(target=until_idle, daemon=True)
        canceller.start()  # in a thread, as cancelling can itself hang on a lost server
        canceller.join(_CANCEL_SECONDS)


@contextmanager
def linked(
    name: str, connecting: AbstractContextManager[S], timeout_minutes: float
) -> Iterator[Link[S]]:
    """However the block ends, its query is cancelled. A server would else run it to its end."""
    link, stack = Link[S](timeout_minutes), ExitStack()
    try:
        opened = link.submit(lambda: stack.enter_context(connecting))
        link.session = link.result_of(name, opened, monotonic())
        yield link
    finally:
        if hasattr(link, "session"):
            link.cancel()
        closed = link.submit(stack.close)
        link.jobs.put(None)
        wait([closed], timeout=_CANCEL_SECONDS)
