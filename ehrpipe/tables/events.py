"""Puts each event in the visit at whose end it is known, and keeps a code once per visit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrpipe.config.mapping import Events
from ehrpipe.indices import stable_order
from ehrpipe.sources.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.sources.times import TIME
from ehrpipe.tables.codes import as_enum, code_names, code_positions
from ehrpipe.tables.moments import END, EVENT, NEVER, START, close_of_day
from ehrpipe.tables.subjects import outside_life, with_subject
from ehrpipe.tables.visits import Stays, holding_slots

_SLOT = pl.col("slot")

NO_EVENTS = pl.DataFrame(
    schema={
        **dict.fromkeys(["subject_id", "code", "unit"], pl.String),
        **dict.fromkeys(["file", "line", "slot"], pl.UInt32),
        "value": pl.Float32,
        "time": TIME,
        "time_is_date": pl.Boolean,
        "block": pl.UInt8,
    }
)


@dataclass(frozen=True)
class Placed:
    kept: pl.DataFrame  # as NO_EVENTS; `slot` is null where a day visit is needed
    withheld: pl.DataFrame  # as `kept`: timed events of open visits, which can be outcomes
    set_aside: pl.DataFrame  # file, line, reason
    counts: dict[str, int]


def _linked(
    heads: pl.DataFrame,
    states: pl.DataFrame,
    stays: Stays,
    known_visit_ids: Callable[[pl.Series], pl.Series],
) -> pl.DataFrame:
    """What each stretch's IDs lead to."""
    key = ["subject_id", "visit_id"]
    heads = with_subject(heads, states).join(stays.links, key, "left", maintain_order="left")
    unlinked = _SLOT.is_null() & pl.col("visit_reason").is_null()
    has_link = pl.col("visit_id").is_not_null()
    strays = heads.filter(unlinked, has_link)["visit_id"].unique()
    others = known_visit_ids(strays) if len(strays) else strays
    borrowed = unlinked & has_link & pl.col("visit_id").is_in(others.implode())
    return heads.with_columns(
        first_reason("reason", "visit_reason", Reason.OTHER_SUBJECTS_VISIT.where(borrowed)),
        has_link=has_link,
        unlinked=unlinked & ~borrowed,
    ).drop("visit_id", "visit_reason")


def place_events(
    groups: RowGroups,
    block: Events,
    rank: int,
    states: pl.DataFrame,
    stays: Stays,
    known_visit_ids: Callable[[pl.Series], pl.Series],
) -> Placed:
    """`known_visit_ids` says which of some IDs the whole visit table has, for any subject."""
    rows = groups.rows(_linked(groups.heads, states, stays, known_visit_ids))
    adrift = Reason.STATIC if block.untimed_is_static else Reason.UNKNOWN_VISIT
    rows = rows.with_columns(
        first_reason(
            "reason",
            adrift.where(pl.col("unlinked") & EVENT.time.is_null()),
            *outside_life(EVENT.day),
        )
    )
    late = EVENT.time > END.time  # a date is its own midnight, and `end` is a latest instant
    timed = IS_KEPT & _SLOT.is_not_null() & EVENT.time.is_not_null()
    counts = rows.select(
        links=(IS_KEPT & pl.col("has_link")).sum(),
        dangling_links=(IS_KEPT & pl.col("has_link") & pl.col("unlinked")).sum(),
        timed_in_visit=timed.sum(),
        outside_visit=(timed & (late | (EVENT.latest < START.time))).sum(),
    ).row(0, named=True)

    rows = rows.with_columns(*EVENT.or_else(END), slot=pl.when(~late.fill_null(False)).then(_SLOT))
    homeless = rows.select(pl.arg_where(IS_KEPT & _SLOT.is_null())).to_series()
    if len(homeless) and len(stays.kept):
        spans = rows.select("subject_id", earliest=EVENT.time, latest=EVENT.latest)[homeless]
        slots = rows["slot"].scatter(homeless, holding_slots(spans, stays.kept))
        rows = rows.with_columns(slots)
    open_slots = stays.kept.filter(END.time == NEVER)["slot"]
    withheld = Reason.OPEN_VISIT.where(_SLOT.is_in(open_slots.implode()))
    rows = rows.with_columns(first_reason("reason", withheld), block=pl.lit(rank, pl.UInt8))
    return Placed(
        kept=rows.select(*NO_EVENTS.columns, "reason").filter(IS_KEPT).drop("reason"),
        withheld=rows.select(*NO_EVENTS.columns, "reason")
        .filter(has_reason(Reason.OPEN_VISIT), EVENT.time < NEVER)
        .drop("reason"),
        set_aside=rows.select("file", "line", "reason").filter(~IS_KEPT),
        counts=counts,
    )


def open_day_visits(events: pl.DataFrame, first_slot: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events, each now with a slot, and the day visits that some of them form."""
    alone = events.filter(_SLOT.is_null()).drop("slot").with_columns(end=close_of_day(EVENT.time))
    days = alone.select("subject_id", "end").unique().with_row_index("slot", first_slot)
    alone = alone.join(days, ["subject_id", "end"], maintain_order="left").select(events.columns)
    return pl.concat([events.filter(_SLOT.is_not_null()), alone]).drop("subject_id"), days


def once_per_visit(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events in sequence order, and the repeats. Neither depends on the order of the files.

    Of a code's rows in a visit, the first block's wins; then the last with a value, which is what
    a clinician would see at discharge; or, with no values, the first.
    """
    events = events.with_columns(as_enum(events["code"]), first_known_at=EVENT.earliest).rechunk()
    visit = events["visit_index"].to_numpy().astype(np.int64)
    key = visit * len(code_names(events["code"])) + code_positions(events["code"])
    order = stable_order(key)
    repeats = np.diff(key[order], prepend=-1) == 0
    contested = repeats | np.append(repeats[1:], False)

    rows = np.sort(order[contested])
    instant, valued = EVENT.time.cast(pl.Int64), pl.col("value").is_not_null()
    ranked = (
        events[rows]
        .with_columns(row=rows, key=key[rows])
        .sort(
            "key",
            pl.col("block").cast(pl.Int32) * 2 + ~valued,
            pl.when(valued).then(-instant).otherwise(instant),
            -pl.col("value"),
            "time_is_date",
            "row",
        )
        .select("row", pl.col("first_known_at").min().over("key"))
    )
    order[contested] = ranked["row"].to_numpy()
    first_known = events["first_known_at"].scatter(ranked["row"], ranked["first_known_at"])
    events, kept = events.with_columns(first_known), order[~repeats]
    by_block = stable_order(visit[kept] << 8 | events["block"].to_numpy()[kept])
    return events[kept[by_block]], events.select("block", "file", "line")[order[repeats]]
