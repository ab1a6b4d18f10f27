"""Runs the tensors' suites on one partition, and turns the checkpoints' results into measures.

Only the functions that go to `gx_host` import Great Expectations. Nothing here imports Polars,
for which the second process has no use.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ehrpipe.indices import Indices
from ehrpipe.schemas import invariants
from ehrpipe.schemas.invariants import Columns
from ehrpipe.tensors.length_buckets import length_buckets
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import Windows, pad_windows
from ehrpipe.validation import gx_host
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.gx_results import Result, merged, save_result

if TYPE_CHECKING:
    import polars as pl

    from ehrpipe.schemas.suites import Suite

_SLOTS_PER_BATCH = 2**17
# A checkpoint costs 0.1 s however few its rows, and about 50 bytes of memory for each.
_BATCHES_PER_CHECKPOINT = 32


def check_tokens(tokens: "pl.DataFrame", vocabulary_size: int, folder: Path) -> list[Measure]:
    result = gx_host.call(_run_on_tokens, invariants.token_rows(tokens), vocabulary_size)
    save_result(result, folder)
    return list(_measures([result], "tokens", len(tokens), "tokens"))


def check_windows(
    shard: Shard, windows: Windows, vocabulary_size: int, folder: Path
) -> list[Measure]:
    """On the arrays of `pad_windows`, which is where the model's batches come from."""
    if not len(windows):
        return [Measure(f"{check}:windows", 0, 0) for check in gx_host.call(_window_checks)]
    parts, slots = [], 0
    for batches in _groups(length_buckets(windows.lengths, _SLOTS_PER_BATCH)):
        tables = []
        for rows in batches:
            padded = pad_windows(shard, windows, rows)
            slots += padded.attention_mask.size
            whole = invariants.window_rows(padded, windows.lengths[rows])
            tables.append((whole, *invariants.slot_rows(padded)))
        parts.append(
            gx_host.call(_run_on_windows, tables, windows.rule.max_length, vocabulary_size)
        )
    results = [merged(of_suite) for of_suite in zip(*parts, strict=True)]
    for result in results:
        save_result(result, folder)
    return [
        *_measures(results[:1], "windows", len(windows), "windows"),
        *_measures(results[1:], "windows", slots, "slots"),
    ]


def _groups(batches: list[Indices]) -> Iterator[list[Indices]]:
    for start in range(0, len(batches), _BATCHES_PER_CHECKPOINT):
        yield batches[start : start + _BATCHES_PER_CHECKPOINT]


def _run_on_tokens(rows: Columns, vocabulary_size: int) -> Result:
    from ehrpipe.schemas import suites

    return _validate(suites.tokens(vocabulary_size), [rows])


def _window_suites(max_length: int, vocabulary_size: int) -> "list[Suite]":
    from ehrpipe.schemas import suites

    return [suites.windows(max_length), suites.real_slots(vocabulary_size), suites.padding()]


def _window_checks() -> list[str]:
    return sorted({check for suite in _window_suites(1, 1) for check in suite.checks})


def _run_on_windows(
    batches: Sequence[Sequence[Columns]], max_length: int, vocabulary_size: int
) -> list[Result]:
    """Each batch has a table for each suite."""
    by_suite = zip(*batches, strict=True)
    suites = _window_suites(max_length, vocabulary_size)
    return [_validate(suite, parts) for suite, parts in zip(suites, by_suite, strict=True)]


def _validate(suite: "Suite", parts: Sequence[Columns]) -> Result:
    import pandas as pd

    from ehrpipe.schemas.checkpoints import run_checkpoint

    # Great Expectations compares 64-bit numbers in bulk, and all others one by one in Python.
    columns = {}
    for name, first in parts[0].items():
        wide = np.float64 if first.dtype.kind == "f" else np.int64
        columns[name] = np.concatenate([part[name] for part in parts], dtype=wide)
    return run_checkpoint(suite, pd.DataFrame(columns, copy=False))


def _measures(results: Iterable[Result], table: str, total: int, unit: str) -> Iterator[Measure]:
    """A check holds only if the checkpoint says that each of its expectations succeeded."""
    failed, errors, details = Counter[str](), set(), defaultdict[str, list[str]](list)
    for result in results:
        for one in result["results"]:
            config = one["expectation_config"]
            check, count = config["meta"]["check"], one["result"].get("unexpected_count", 0)
            failed[check] += count
            if not one["success"]:
                details[check].append(f"{config['type']} in gx/{result['suite_name']}.json")
                errors |= set() if count else {check}
    for check, count in failed.items():
        detail = ", ".join(dict.fromkeys(details[check]))
        yield Measure(
            f"{check}:{table}", min(count, total), total, detail, error=check in errors, unit=unit
        )
