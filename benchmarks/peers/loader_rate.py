"""Times a loader: shuffled, 64 samples of up to 256 tokens a batch, no workers."""

import time
from collections.abc import Callable, Iterable

BATCH_SIZE = 64
MAX_TOKENS = 256
SECONDS = 10


def print_rate(loader: Iterable, count_samples: Callable[..., int]) -> None:
    """The first batch is not timed, as it opens the files."""
    next(iter(loader))
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < SECONDS:
        for batch in loader:
            samples += count_samples(batch)
            if time.perf_counter() - started >= SECONDS:
                break
    print(f"{samples / elapsed:.0f} samples/s")
