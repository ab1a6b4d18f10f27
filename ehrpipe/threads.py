"""Work that is done side by side, or ahead of its consumer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """A thread makes the next item while the last is in use. No item may be None."""
    with ThreadPoolExecutor(1) as thread:
        source = iter(items)
        upcoming = thread.submit(next, source, None)
        while (item := result_of(upcoming)) is not None:
            upcoming = thread.submit(next, source, None)
            yield item


def result_of(future: Future[Result]) -> Result:
    """Once Polars is imported, Ctrl-C no longer ends a wait that has no timeout."""
    while wait([future], timeout=1).not_done:
        pass
    return future.result()


def in_threads(calls: Sequence[Callable[[], Item]], workers: int) -> Iterator[Item]:
    """Their results, in order."""
    if len(calls) == 1:
        yield calls[0]()  # in this thread, where Ctrl-C reaches it
        return
    pool = ThreadPoolExecutor(workers)
    try:
        for future in [pool.submit(call) for call in calls]:
            yield result_of(future)
    except Exception:
        pool.shutdown(cancel_futures=True)  # no job may outlast the folder's lock
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a long read
