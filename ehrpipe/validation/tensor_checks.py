"""Runs the tensors' suites on one partition, and turns the checkpoints' results into measures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from ehrpipe.indices import Indices
from ehrpipe.schemas import invariants, suites
from ehrpipe.schemas.checkpoints import Result, run_checkpoint
from ehrpipe.schemas.invariants import Columns
from ehrpipe.tensors.length_buckets import length_buckets
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import Windows, pad_windows
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.gx_results import merged, save_result

_SLOTS_PER_BATCH = 2**17
# A checkpoint costs 0.1 s however few its rows, and about 50 bytes of memory for each.
_BATCHES_PER_CHECKPOINT = 32


def check_tokens(tokens: pl.DataFrame, vocabulary_size: int, folder: Path) -> list[Measure]:
    result = _validate(suites.tokens(vocabulary_size), [invariants.token_rows(tokens)])
    save_result(result, folder)
    return list(_measures([result], "tokens", len(tokens), "tokens"))


def check_windows(
    shard: Shard, windows: Windows, vocabulary_size: int, folder: Path
) -> list[Measure]:
    """On the arrays of `pad_windows`, which is where the model's batches come from."""
    per_window = suites.windows(windows.rule.max_length)
    per_slot = suites.real_slots(vocabulary_size), suites.padding()
    if not len(windows):
        checks = {check for suite in (per_window, *per_slot) for check in suite.checks}
        return [Measure(f"{check}:windows", 0, 0) for check in sorted(checks)]
    parts, slots = defaultdict[str, list[Result]](list), 0
    for batches in _groups(length_buckets(windows.lengths, _SLOTS_PER_BATCH)):
        tables = []
        for rows in batches:
            padded = pad_windows(shard, windows, rows)
            slots += padded.attention_mask.size
            whole = invariants.window_rows(padded, windows.lengths[rows])
            tables.append((whole, *invariants.slot_rows(padded)))
        for position, suite in enumerate((per_window, *per_slot)):
            parts[suite.name].append(_validate(suite, [table[position] for table in tables]))
    results = [merged(part) for part in parts.values()]
    for result in results:
        save_result(result, folder)
    return [
        *_measures(results[:1], "windows", len(windows), "windows"),
        *_measures(results[1:], "windows", slots, "slots"),
    ]


def _groups(batches: list[Indices]) -> Iterator[list[Indices]]:
    for start in range(0, len(batches), _BATCHES_PER_CHECKPOINT):
        yield batches[start : start + _BATCHES_PER_CHECKPOINT]


def _validate(suite: suites.Suite, parts: Sequence[Columns]) -> Result:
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
