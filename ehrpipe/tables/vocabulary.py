"""Fits value bins and the vocabulary. Both see `train` alone, and neither sees row order."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import polars as pl

from ehrpipe.config.settings import VocabularySettings
from ehrpipe.tables.codes import count_codes, with_more_names
from ehrpipe.tables.results import one_per_visit
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

Bins = Mapping[str, tuple[float, ...]]

# Values are tallied at this precision, which bounds the tally however many rows there are.
_SIGNIFICANT_DIGITS = 4
_LEVEL = pl.col("value").cast(pl.Float64).round_sig_figs(_SIGNIFICANT_DIGITS).alias("level")


def tally(frames: Iterable[pl.DataFrame], *key: str) -> pl.DataFrame:
    """Sums the other columns by key, one frame at a time. There must be at least one."""
    total: list[pl.DataFrame] = []
    for frame in frames:
        counts = frame.with_columns(pl.exclude(key).cast(pl.Int64))
        total = [pl.concat([*total, counts]).group_by(key).sum()]
    return total[0].sort(key)


def _levels(events: pl.DataFrame) -> pl.DataFrame:
    counts = events.drop_nulls("value").group_by("code", _LEVEL).len("rows")
    return counts.with_columns(pl.col("code").cast(pl.String))


def fit_bins(partitions: Iterable[pl.DataFrame], bins: int) -> dict[str, tuple[float, ...]]:
    """Per code, the upper edges of all bins but the last. Ties make fewer bins."""
    levels = tally(map(_levels, partitions), "code", "level")
    below, total = pl.col("rows").cum_sum().over("code"), pl.col("rows").sum().over("code")
    reaches_a_quantile = below * bins // total > (below - pl.col("rows")) * bins // total
    edges = (
        levels.with_columns(edge=pl.when(reaches_a_quantile & (below < total)).then("level"))
        .group_by("code", maintain_order=True)
        .agg(pl.col("edge").drop_nulls())
    )
    return {code: tuple(values) for code, values in edges.rows()}


def token_codes(events: pl.DataFrame, bins: Bins) -> pl.Series:
    """`CODE//Q3` for a value in the third bin; the plain code with no value or no bins."""
    if not bins or events["value"].is_null().all():
        return events["code"]
    uppers = [
        (code, edge, f"{code}//Q{number}")
        for code, edges in bins.items()
        for number, edge in enumerate((*edges, float("inf")), start=1)
    ]
    table = pl.DataFrame(uppers, ["code", "edge", "token"], orient="row").sort("edge")
    found = (
        _levels(events)
        .sort("level")
        .join_asof(
            table,
            left_on="level",
            right_on="edge",
            by="code",
            strategy="forward",
            check_sortedness=False,
        )
    )
    codes = with_more_names(events["code"], found["token"].drop_nulls().unique().sort())
    found = found.select("level", pl.col("code", "token").cast(codes.dtype))
    joined = events.select(codes, _LEVEL).join(
        found, ["code", "level"], "left", maintain_order="left"
    )
    return joined.select(code=pl.coalesce("token", "code")).to_series()


def fit_vocabulary(
    train_events: Callable[[], Iterator[pl.DataFrame]],
    settings: VocabularySettings,
    *,
    has_values: bool,
) -> Vocabulary:
    bins = fit_bins(map(one_per_visit, train_events()), settings.value_bins) if has_values else {}
    shown = map(one_per_visit, train_events())
    counts = tally((count_codes(token_codes(events, bins)) for events in shown), "code")
    common = counts.filter(
        pl.col("rows") >= settings.min_count, ~pl.col("code").is_in(SPECIAL_CODES)
    ).sort("rows", "code", descending=[True, False])
    return Vocabulary((*SPECIAL_CODES, *common["code"]), bins)
