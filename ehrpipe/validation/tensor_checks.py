"""The tensors as tables, a row per token, window or slot, and what the suites say of them.

Great Expectations cannot group by subject or look at the row before, so a row also carries its step
from that row. A slot is one position of one padded window.

This file imports Great Expectations, so import it late.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from numpy.typing import NDArray

from ehrpipe.schemas import suites
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import TENSORS, PaddedWindows, Windows, length_buckets, pad_windows
from ehrpipe.validation.checks import Measure, SuiteResult

Columns = dict[str, NDArray[Any]]

_SLOTS_PER_BATCH = 2**17
# A run of a suite costs 10 ms however few its rows, and about 12 bytes of memory for each cell.
_CELLS_PER_RUN = 2**21


class Tested(NamedTuple):
    """What a suite came to."""

    measures: list[Measure]
    results: list[SuiteResult]  # one for each run that its rows took


def token_rows(tokens: pl.DataFrame) -> Columns:
    subject_step = np.diff(tokens["subject_index"].to_numpy(), prepend=np.int32(-1))
    visit = tokens["visit_id"].to_numpy()
    step = np.diff(visit, prepend=np.int32(0))
    # A subject's first token has no step. It must be in visit 0, and subjects must not interleave.
    first = np.flatnonzero(subject_step)
    step[first] = np.where((subject_step[first] == 1) & (visit[first] == 0), 0, -1)
    codes, ages = tokens["code_id"].to_numpy(), tokens["age"].to_numpy()
    return {"codes": codes, "ages": ages, "visit_id_step": step}


def window_rows(padded: PaddedWindows, token_counts: NDArray[Any]) -> Columns:
    """`token_counts` come from the window plan, which knows nothing of the mask."""
    mask = padded.attention_mask
    lengths = {
        f"{name}_length": np.full(len(mask), padded[name].shape[1])
        for name in (*TENSORS["token"], *TENSORS["visit"], *TENSORS["trait"])
    }
    return lengths | {
        "token_count": token_counts,
        "mask_sum": mask.sum(axis=1, dtype=np.int64),
        "first_visit_id": padded.visit_ids[:, 0],
        "first_mask": mask[:, 0],
    }


def slot_rows(padded: PaddedWindows) -> tuple[Columns, Columns]:
    """The real slots and the padding. The mask alone tells them apart, as it does in the model."""
    tensors = {name: padded[name] for name in TENSORS["token"]}
    # Unequal lengths are the `windows` suite's to report.
    length = min(tensor.shape[1] for tensor in tensors.values())
    tensors = {name: tensor[:, :length] for name, tensor in tensors.items()}
    mask, visit_ids = tensors["attention_mask"], tensors["visit_ids"]
    is_real = mask == 1
    real = {
        "codes": tensors["codes"],
        "ages": tensors["ages"],
        "visit_id_step": np.diff(visit_ids, prepend=visit_ids[:, :1]),
        "previous_mask": np.hstack([mask[:, :1], mask[:, :-1]]),
    }
    others = np.flatnonzero(~is_real)
    padding = {
        name: tensor.reshape(mask.size, *tensor.shape[2:]).take(others, axis=0)
        for name, tensor in tensors.items()
    }
    # An input with columns counts by its largest. np.maximum keeps a NaN.
    padding = {
        name: (reduce(np.maximum, np.abs(rows).T) if rows.ndim > 1 else rows).astype(np.float32)
        for name, rows in padding.items()
    }
    padding["pad_value"] = np.full(len(others), PAD, np.float32)
    return {name: tensor[is_real] for name, tensor in real.items()}, padding


def check_tokens(tokens: pl.DataFrame, vocabulary_size: int) -> Tested:
    return _check(suites.tokens(vocabulary_size), [token_rows(tokens)])


def check_windows(
    shard: Shard, windows: Windows, vocabulary_size: int, max_length: int
) -> tuple[Tested, Tested, Tested]:
    """The windows, their real slots and their padding, as `pad_windows` gives them to the model."""
    whole, padding = list[Columns](), list[Columns]()

    def real_slots() -> Iterator[Columns]:  # too many to hold at once
        for rows in length_buckets(windows.lengths, _SLOTS_PER_BATCH):
            padded = pad_windows(shard, windows, rows)
            real, others = slot_rows(padded)
            whole.append(window_rows(padded, windows.lengths[rows]))
            padding.append(others)
            yield real

    real = _check(suites.real_slots(vocabulary_size), real_slots())
    return _check(suites.windows(max_length), whole), real, _check(suites.padding(), padding)


def _check(suite: suites.Suite, tables: Iterable[Columns]) -> Tested:
    results, total = [], 0
    for some in _per_run(tables):
        rows = _joined(some)
        if len(rows):
            results.append(suite.run(rows))
            total += len(rows)
    table = "tokens" if suite.name == "tokens" else "windows"
    if not results:
        return Tested([Measure(f"{check}:{table}", 0, 0) for check in sorted({*suite.checks})], [])
    unit = suite.name if suite.name in ("tokens", "windows") else "slots"
    return Tested(list(_measures(merged(results), table, total, unit)), results)


def _per_run(tables: Iterable[Columns]) -> Iterator[list[Columns]]:
    some, cells = list[Columns](), 0
    for table in tables:
        some.append(table)
        cells += sum(map(len, table.values()))
        if cells >= _CELLS_PER_RUN:
            yield some
            some, cells = [], 0
    if some:
        yield some


def _joined(tables: Sequence[Columns]) -> pd.DataFrame:
    """Great Expectations compares 64-bit numbers in bulk, and all others one by one in Python."""

    def column(name: str) -> NDArray[Any]:
        wide = np.float64 if tables[0][name].dtype.kind == "f" else np.int64
        return np.concatenate([table[name] for table in tables], dtype=wide)

    return pd.DataFrame({name: column(name) for name in tables[0]}, copy=False)


def _measures(result: SuiteResult, table: str, total: int, unit: str) -> Iterator[Measure]:
    """A check holds only if Great Expectations says that each of its expectations succeeded."""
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


def merged(results: Sequence[SuiteResult]) -> SuiteResult:
    """One suite's results on parts of the rows, as its result on all their rows."""
    whole = []
    for parts in zip(*(result["results"] for result in results), strict=True):
        counts = {
            key: sum(part["result"].get(key) or 0 for part in parts)
            for key in ("element_count", "unexpected_count", "missing_count")
        }
        percent = 100 * counts["unexpected_count"] / max(counts["element_count"], 1)
        success, found = all(p["success"] for p in parts), counts | {"unexpected_percent": percent}
        whole.append(parts[0] | {"success": success, "result": found})
    return suites.suite_result(results[0]["suite_name"], whole)
