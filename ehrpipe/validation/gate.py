"""The tensor gate: Pandera and Great Expectations on every token row and every window."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from ehrpipe.schemas.contracts import CONTRACTS, broken_checks, rule_schema
from ehrpipe.schemas.rules import TOKEN_RULES, WINDOW_RULES, Rule, token_facts, window_facts
from ehrpipe.schemas.suites import rule_suite
from ehrpipe.tensors.buckets import length_buckets
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import Windows, pad_windows
from ehrpipe.validation.checks import Measure, list_names
from ehrpipe.validation.expectations import run_suite, save_result

_SLOTS_AT_ONCE = 2**17


def check_contracts(frames: Mapping[str, pl.DataFrame]) -> list[Measure]:
    measures = []
    for name, frame in frames.items():
        broken = broken_checks(CONTRACTS[name], frame)
        total = int(bool(len(frame) or broken))
        measures.append(
            Measure(f"contract:{name}", int(bool(broken)), total, list_names(sorted(broken)))
        )
    return measures


def _enforce(name: str, rules: Sequence[Rule], facts: pl.DataFrame, folder: Path) -> list[Measure]:
    if facts.is_empty():
        return [Measure(f"{rule.name}:{name}", 0, 0) for rule in rules]
    refused = broken_checks(rule_schema(rules), facts)
    frame = pd.DataFrame({column.name: column.to_numpy() for column in facts})
    result = run_suite(name, rule_suite(rules), frame)
    save_result(result, folder)
    measures = []
    for rule, one in zip(rules, result["results"], strict=True):
        failed = one["result"].get("unexpected_count", 0)
        agreed = (rule.name in refused) == bool(failed) and one["success"] == (not failed)
        detail = "" if agreed else "Pandera and Great Expectations disagree."
        measures.append(
            Measure(f"{rule.name}:{name}", failed, len(facts), detail, error=not agreed)
        )
    return measures


def check_tokens(tokens: pl.DataFrame, vocabulary_size: int, folder: Path) -> list[Measure]:
    return _enforce("tokens", TOKEN_RULES, token_facts(tokens, vocabulary_size), folder)


def check_windows(
    shard: Shard, windows: Windows, vocabulary_size: int, folder: Path
) -> list[Measure]:
    """On the arrays of `pad_windows`, which is where the model's batches come from."""
    chunks = [
        window_facts(
            pad_windows(shard, windows, rows),
            windows.lengths[rows],
            vocabulary_size,
            windows.rule.max_length,
        )
        for rows in length_buckets(windows.lengths, _SLOTS_AT_ONCE)
    ]
    names = [rule.name for rule in WINDOW_RULES] if chunks else []
    facts = pl.DataFrame({name: np.concatenate([c[name] for c in chunks]) for name in names})
    return _enforce("windows", WINDOW_RULES, facts, folder)
