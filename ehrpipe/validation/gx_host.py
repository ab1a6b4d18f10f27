"""Where Great Expectations runs: in this process, or in a second one.

It takes seconds to import, and holds Python's lock while it works, which stalls every thread that
reads or checks rows. So the command line, whose processes are its own, gives it a second one.
"""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any, ParamSpec, TypeVar

from ehrpipe.errors import EhrpipeError, without_values
from ehrpipe.processes import tethered

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_GREAT_EXPECTATIONS = "ehrpipe.schemas.suites"

# Its modules import each other in circles, so two threads that import it at once can both fail.
_one_call_at_a_time = threading.Lock()


class _SecondProcess:
    """It starts when it is first wanted."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._link: Connection | None = None
        self._starting = threading.Lock()

    def link(self) -> Connection:
        with self._starting:
            if self._link is None:
                ours, theirs = Pipe()
                self._link = self._stack.enter_context(ours)
                with theirs:
                    end = theirs.fileno()
                    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # more would only spin
                    child = tethered(f"{__name__}:_serve", str(end), pass_fds=[end], env=env)
                    self._stack.enter_context(child)
            return self._link

    def stop(self) -> None:
        with self._starting:
            self._link = None
            self._stack.close()

    def call(self, work: Callable[[], Result]) -> Result:
        link = self.link()
        try:
            link.send(work)
            answer: Result | Exception = link.recv()
        except (EOFError, OSError):
            raise EhrpipeError(
                "The process that runs Great Expectations has ended, perhaps for lack of "
                "memory. Run the command again, and raise execution.partitions if it recurs."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


_second: _SecondProcess | None = None


@contextmanager
def in_second_process() -> Iterator[None]:
    global _second
    _second = _SecondProcess()
    try:
        yield
    finally:
        stop_second_process()
        _second = None


def start_second_process() -> None:
    if _second:
        _second.link()


def stop_second_process() -> None:
    if _second:
        _second.stop()


def call(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """For a function that imports Great Expectations. It, its arguments and its result pickle."""
    work = partial(function, *args, **kwargs)
    with _one_call_at_a_time:
        return _second.call(work) if _second else work()


def _serve() -> None:
    """The second process starts here."""
    gc.disable()  # the import makes a million objects, and none is garbage
    import_module(_GREAT_EXPECTATIONS)
    import_module("ehrpipe.validation.tensor_checks")  # or the first gate would wait for it
    gc.freeze()
    with Connection(int(sys.argv[1])) as link, suppress(EOFError, OSError):
        while True:
            link.send(_answer(link.recv()))
            gc.collect()  # only what this call left, while the caller carries on


def _answer(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        safe = without_values(error, "Great Expectations")
        if safe is error:  # under EHRPIPE_DEBUG, where pickling would drop the traceback
            error.add_note(f"In the process of Great Expectations:\n{traceback.format_exc()}")
        return safe
