"""For runs that nobody watches: a database that restarts must not cost the night."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from ehrpipe.errors import ConnectionLostError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

DELAYS_SECONDS = [5, 15, 30, 70, 180, 600]  # a quarter of an hour in all


def retried(work: Callable[[], Result]) -> Result:
    """Any other error would only come again."""
    for seconds in DELAYS_SECONDS:
        try:
            return work()
        except ConnectionLostError as error:
            logger.warning("warning: %s\nTrying again in %gs.", error, seconds)
        time.sleep(seconds)
    return work()
