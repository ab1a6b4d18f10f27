"""Waiting for a database: up to a deadline, and so that Ctrl-C ends the wait.

Python handles no signal while a driver waits, so each connection lives in a thread of its own.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Thread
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


@dataclass(frozen=True)
class _Deadline:
    name: str
    minutes: float
    start: float = field(default_factory=time.monotonic)

    def result_of(self, future: Future[T]) -> T:
        while (seconds := self.start + 60 * self.minutes - time.monotonic()) > 0:
            if wait([future], timeout=min(seconds, 1)).done:
                return future.result()
        raise TimedOutError(
            f"{self.name}: stopped after source.timeout_minutes, which is {self.minutes:g}. "
            "A query is slow, or waits for a lock that another program holds. Correct the query, "
            "end that program, or raise the setting."
        )


class _Worker:
    """Unlike a pool's thread, it lets the program end while a driver still waits."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        for future, work in iter(self._jobs.get, None):
            try:
                future.set_result(work())
            except BaseException as error:  # a panic in Polars is no Exception
                future.set_exception(error)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._jobs.put((future := Future[T](), work))
        return future

    def end(self) -> None:
        self._jobs.put(None)


@dataclass(frozen=True)
class Link(Generic[S]):
    """A session in its thread. `name` says in an error what took too long."""

    session: S
    worker: _Worker
    timeout_minutes: float

    def call(self, name: str, work: Callable[[S], T]) -> T:
        deadline = _Deadline(name, self.timeout_minutes)
        return deadline.result_of(self.worker.submit(lambda: work(self.session)))

    def stream(self, name: str, generator: Callable[[S], Iterator[T]]) -> Iterator[T]:
        """One deadline for all the items. The next is made while the last is in use."""
        deadline, items = _Deadline(name, self.timeout_minutes), generator(self.session)
        upcoming = self.worker.submit(lambda: next(items, None))
        while (item := deadline.result_of(upcoming)) is not None:
            upcoming = self.worker.submit(lambda: next(items, None))
            yield item

    def cancel(self) -> None:
        """Again and again, as one that comes between two statements is lost."""

        def until_idle() -> None:
            while wait([idle], timeout=0.1).not_done:
                with suppress(Exception):
                    self.session.cancel()

        idle = self.worker.submit(lambda: None)
        canceller = Thread(target=until_idle, daemon=True)
        canceller.start()  # in a thread, as cancelling can itself hang on a lost server
        canceller.join(_CANCEL_SECONDS)


@contextmanager
def linked(
    name: str, connecting: AbstractContextManager[S], timeout_minutes: float
) -> Iterator[Link[S]]:
    """However the block ends, its query is cancelled. A server would else run it to its end."""
    worker, stack, link = _Worker(), ExitStack(), None
    try:
        opened = worker.submit(lambda: stack.enter_context(connecting))
        link = Link(_Deadline(name, timeout_minutes).result_of(opened), worker, timeout_minutes)
        yield link
    finally:
        if link:
            link.cancel()
        closed = worker.submit(stack.close)
        worker.end()
        wait([closed], timeout=_CANCEL_SECONDS)
