"""Groups windows of like length under a budget of slots, so that little of a batch is padding."""

import numpy as np

from ehrpipe.indices import Indices


def length_buckets(
    lengths: Indices, batch_tokens: int, random: np.random.Generator | None = None
) -> list[Indices]:
    """Positions in `lengths`, by batch. A window longer than the budget is a batch by itself.

    `random` only breaks ties, so the number of batches is the same in every epoch.
    """
    order = np.arange(len(lengths)) if random is None else random.permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    buckets = []
    start = 0
    while start < len(order):
        size = max(batch_tokens // int(lengths[order[start]]), 1)
        buckets.append(order[start : start + size])
        start += size
    return buckets
