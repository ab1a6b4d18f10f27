"""Runs the tensors' suites, and turns the checkpoints' results into measures.

Only the functions that go to `gx_host` import Great Expectations. Nothing here imports Polars,
for which the second process has no use.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ehrpipe.schemas import invariants
from ehrpipe.schemas.invariants import Columns
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import Windows, length_buckets, pad_windows
from ehrpipe.validation import gx_host
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.gx_results import Result, merged, save_result

if TYPE_CHECKING:
    import polars as pl

    from ehrpipe.schemas.suites import Suite

_SLOTS_PER_BATCH = 2**17
# A checkpoint costs 0.1 s however few its rows, and about 12 bytes of memory for each cell.
_CELLS_PER_CHECKPOINT = 2**23


class Slots(NamedTuple):
    """What a partition's padded windows came to."""

    measures: list[Measure]  # of the real slots
    other_rows: dict[str, Columns]  # for the suites `windows` and `padding`, if there are any


def check_tokens(tokens: "pl.DataFrame", vocabulary_size: int, folder: Path) -> list[Measure]:
    return _check("tokens", [vocabulary_size], [invariants.token_rows(tokens)], folder)


def check_slots(shard: Shard, windows: Windows, vocabulary_size: int, folder: Path) -> Slots:
    """On the arrays of `pad_windows`, which is where the model's batches come from."""
    other_rows = defaultdict[str, list[Columns]](list)

    def real_slots() -> Iterator[Columns]:
        for rows in length_buckets(windows.lengths, _SLOTS_PER_BATCH):
            padded = pad_windows(shard, windows, rows)
            real, padding = invariants.slot_rows(padded)
            other_rows["windows"].append(invariants.window_rows(padded, windows.lengths[rows]))
            other_rows["padding"].append(padding)
            yield real

    measures = _check("real_slots", [vocabulary_size], real_slots(), folder)
    return Slots(measures, {name: _joined(tables) for name, tables in other_rows.items()})


def check_windows(tables: Iterable[Columns], max_length: int, folder: Path) -> list[Measure]:
    return _check("windows", [max_length], tables, folder)


def check_padding(tables: Iterable[Columns], folder: Path) -> list[Measure]:
    return _check("padding", [], tables, folder)


def _check(suite: str, limits: list[int], tables: Iterable[Columns], folder: Path) -> list[Measure]:
    """`suite` names a function of schemas/suites.py, and `limits` are its arguments.

    It goes by name, since importing that file here would import Great Expectations.
    """
    results, total = [], 0
    for some, rows in _per_checkpoint(tables):
        results.append(gx_host.call(_validate, suite, limits, some))
        total += rows
    table = "tokens" if suite == "tokens" else "windows"
    if not results:
        return [Measure(f"{check}:{table}", 0, 0) for check in gx_host.call(_checks, suite, limits)]
    save_result(result := merged(results), folder)
    unit = suite if suite in ("tokens", "windows") else "slots"
    return list(_measures(result, table, total, unit))


def _per_checkpoint(tables: Iterable[Columns]) -> Iterator[tuple[list[Columns], int]]:
    """The tables of each checkpoint, and their number of rows."""
    some: list[Columns] = []
    rows = 0
    for table in tables:
        some.append(table)
        rows += max(map(len, table.values()))
        if rows * len(table) >= _CELLS_PER_CHECKPOINT:
            yield some, rows
            some, rows = [], 0
    if some:
        yield some, rows


def _joined(tables: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _suite(name: str, limits: list[int]) -> "Suite":
    from ehrpipe.schemas import suites

    suite: Suite = getattr(suites, name)(*limits)
    return suite


def _checks(suite: str, limits: list[int]) -> list[str]:
    return sorted(set(_suite(suite, limits).checks))


def _validate(suite: str, limits: list[int], tables: Sequence[Columns]) -> Result:
    import pandas as pd

    from ehrpipe.schemas.checkpoints import run_checkpoint

    # Great Expectations compares 64-bit numbers in bulk, and all others one by one in Python.
    columns = {}
    for name, first in tables[0].items():
        wide = np.float64 if first.dtype.kind == "f" else np.int64
        columns[name] = np.concatenate([table[name] for table in tables], dtype=wide)
    return run_checkpoint(_suite(suite, limits), pd.DataFrame(columns, copy=False))


def _measures(result: Result, table: str, total: int, unit: str) -> Iterator[Measure]:
    """A check holds only if the checkpoint says that each of its expectations succeeded."""
    failed, errors, details = Counter[str](), set(), defaultdict[str, list[str]](list)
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
