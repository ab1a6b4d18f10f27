"""Puts each event in the visit at whose end it is known, or with its subject alone."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import reduce

import numpy as np
import polars as pl

from ehrpipe.config.mapping import Events
from ehrpipe.indices import opens_run, stable_order
from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.sources.cells.times import TIME
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.tables.code_enums import as_enum, in_sequence, sequence_keys
from ehrpipe.tables.ledger import Lines
from ehrpipe.tables.moments import END, EVENT, NEVER, START, close_of_day, start_of_day
from ehrpipe.tables.subjects import mark_repeats, outside_life, with_subject
from ehrpipe.tables.visits import LINKED, SettledStays, holding_slots

# For those of some visit IDs that any subject has: `visit_id`, and the earliest `start` with it.
FirstStarts = Callable[[pl.Series], pl.DataFrame]

# What a row says besides its code. `>50` is the value 50 with the bound 1, `<5` has the bound -1,
# and `positive` is a text with no value.
RESULT = pl.Schema(
    {"value": pl.Float32, "value_bound": pl.Int8, "value_text": pl.String, "unit": pl.String}
)

_SLOT = pl.col("slot")
# An event's date is its own midnight, and a stay's `end` is its latest instant.
_IS_LATE = (EVENT.time > END.time).fill_null(False)
_KEY = ["subject_id", "visit_id"]
_ALWAYS = pl.lit(datetime.min, TIME)
_CLOSE_OF_LIFE = close_of_day(pl.col("death_day").cast(TIME))
# A trait counts as known from the start. Of two results one came later, and none says which.
_HAS_RESULT = pl.any_horizontal(pl.col("value", "value_text").is_not_null())
_RESULTS = pl.struct("value", "value_bound", "value_text").filter(_HAS_RESULT).n_unique()
_CHANGES = _RESULTS.over("subject_id", "code", "source_code") > 1
# What tasks go by, where it differs from what the model sees: the code before any roll-up, and
# the last instant of the row's own time, if the row became known only later.
_AS_RECORDED = pl.Schema({"source_code": pl.String(), "occurred_at": TIME})

NO_EVENTS = pl.DataFrame(
    schema={
        **dict.fromkeys(["subject_id", "code"], pl.String),
        **dict.fromkeys(["file", "line", "slot"], pl.UInt32),
        **RESULT,
        "time": TIME,
        "time_is_date": pl.Boolean,
        "block": pl.UInt8,
        **_AS_RECORDED,
    }
)
NO_WITHHELD = pl.DataFrame(
    schema={
        "subject_id": pl.String,
        "block": pl.UInt8,
        "code": pl.String,
        **RESULT,
        "time": TIME,
        "time_is_date": pl.Boolean,
        "visit_start": TIME,  # of the visit that the event is linked to
        "is_input": pl.Boolean,
        **_AS_RECORDED,
    }
)
_NO_STARTS = pl.DataFrame(schema={"visit_id": pl.String, "start": TIME})


@dataclass(frozen=True)
class Placed:
    kept: pl.DataFrame  # as NO_EVENTS, with Enum codes; a null `slot` needs a day visit
    traits: pl.DataFrame  # as NO_EVENTS, with no time and no slot
    withheld: pl.DataFrame  # timed events of open visits, and all events that are no input
    lines: Lines  # of all rows but those in `kept`, which may yet prove to be repeats
    counts: dict[str, int]

    def joined(self, other: "Placed") -> "Placed":
        """With other rows of its block, none of which is in a visit."""
        return Placed(
            self.kept,
            pl.concat([self.traits, other.traits]),
            pl.concat([self.withheld, other.withheld]),
            self.lines + other.lines,
            self.counts | other.counts,
        )


def _linked(
    groups: RowGroups, states: pl.DataFrame, stays: SettledStays, first_starts: FirstStarts
) -> pl.DataFrame:
    """The rows, with what their IDs lead to."""
    heads = with_subject(groups.heads, states).join(
        stays.links, _KEY, "left", maintain_order="left"
    )
    unlinked = _SLOT.is_null() & pl.col("visit_reason").is_null()
    has_link = pl.col("visit_id").is_not_null()
    strays = heads.filter(unlinked, has_link)["visit_id"].unique()
    heads = heads.with_columns(
        first_reason("reason", "visit_reason"), has_link=has_link, unlinked=unlinked
    ).drop("visit_reason")
    if not len(strays) and not len(stays.reused):
        return groups.rows(heads.drop("visit_id", "reused")).with_columns(borrowed=False)
    others = first_starts(strays) if len(strays) else _NO_STARTS
    others = others.rename({"start": "others_start"}).with_columns(borrowed=True)
    heads = heads.join(others, "visit_id", "left", maintain_order="left").with_columns(
        borrowed=pl.col("borrowed").fill_null(False) & pl.col("unlinked")
    )
    rows = _in_own_use(groups.rows(heads), stays.reused)
    # If the other subject's visit came later, the event was placed by its time until then, and an
    # ID that is handed out again must not take it away.
    stands = (EVENT.latest < pl.col("others_start")).fill_null(False)
    theirs = pl.col("borrowed") & ~stands
    return rows.with_columns(
        first_reason("reason", Reason.OTHER_SUBJECTS_VISIT.where(theirs)),
        unlinked=pl.col("unlinked") & ~theirs,
    ).drop("visit_id", "reused", "others_start")


def _in_own_use(rows: pl.DataFrame, uses: pl.DataFrame) -> pl.DataFrame:
    """A timed event whose visit ID is reused belongs to the latest such stay that had begun."""
    timed = rows.with_row_index().filter("reused", EVENT.time.is_not_null())
    if timed.is_empty():
        return rows
    is_first = pl.struct(_KEY).is_first_distinct()
    uses = uses.with_columns(since=pl.when(is_first).then(_ALWAYS).otherwise("start"))
    found = (
        timed.select("index", *_KEY, since=EVENT.latest)
        .sort("since")
        .join_asof(uses.sort("since"), on="since", by=_KEY, check_sortedness=False)
    )
    return rows.with_columns(rows[name].scatter(found["index"], found[name]) for name in LINKED)


def place_events(
    groups: RowGroups,
    block: Events,
    rank: int,
    states: pl.DataFrame,
    stays: SettledStays,
    first_starts: FirstStarts,
) -> Placed:
    rows = _linked(groups, states, stays, first_starts)
    absent = {
        name: kind for name, kind in (*RESULT.items(), *_AS_RECORDED.items()) if name not in rows
    }
    adrift = pl.col("unlinked") & EVENT.time.is_null()
    is_trait = pl.lit(True) if block.static else adrift & block.untimed_is_static
    # A fatal stay may be closed, and its last rows entered, in the night after the death.
    closes_stay = ~_IS_LATE & (END.day == pl.col("death_day") + timedelta(days=1))
    day = pl.when(closes_stay).then(EVENT.day.clip(upper_bound="death_day")).otherwise(EVENT.day)
    rows = rows.with_columns(
        *(pl.lit(None, kind).alias(name) for name, kind in absent.items()),
        first_reason("reason", Reason.UNKNOWN_VISIT.where(adrift & ~is_trait), *outside_life(day)),
        block=pl.lit(rank, pl.UInt8),
    )
    traits = rows.clear()
    if block.static or block.untimed_is_static:
        traits, rows = rows.filter(IS_KEPT & is_trait), rows.filter(~(IS_KEPT & is_trait))
    counts = _link_counts(rows)
    rows = _when_known(rows, block)
    rows = rows.with_columns(*EVENT.or_else(END), slot=pl.when(~_IS_LATE).then(_SLOT))
    if not block.input:
        return _kept_from_input(rows, traits, counts)

    others = []
    if block.not_input:
        hidden = rows.filter("not_input"), traits.filter("not_input")
        others.append(_kept_from_input(*hidden, {}))
        rows, traits = rows.remove("not_input"), traits.remove("not_input")
    if len(traits):
        others.append(_as_traits(traits))
    rows = _in_visits(rows, stays)
    aside = rows.filter(~IS_KEPT)
    # In an open stay, a row that waits for the discharge is no input yet, but may be an outcome.
    waits = (
        (END.time == NEVER) & pl.col("at_discharge") if block.known_at_discharge else pl.lit(False)
    )
    withheld = _withheld(
        aside.filter(has_reason(Reason.OPEN_VISIT)), is_input=~waits.fill_null(False)
    )
    counts |= {"traits": 0, "changing_traits": 0}
    placed = Placed(_kept(rows), NO_EVENTS, withheld, Lines.of(aside), counts)
    return reduce(Placed.joined, others, placed)


def _as_traits(rows: pl.DataFrame) -> Placed:
    rows = rows.with_columns(first_reason("reason", Reason.CONFLICTING_ROWS.where(_CHANGES)))
    counts = {
        "traits": rows.n_unique(["subject_id", "code"]),
        "changing_traits": rows.filter(~IS_KEPT).n_unique(["subject_id", "code"]),
    }
    rolled_up = rows.filter(IS_KEPT, pl.col("source_code").is_not_null())
    withheld = _withheld(_from_birth(rolled_up), is_input=False)
    rows = mark_repeats(rows, "subject_id", "code", *RESULT)
    traits = _kept(rows).cast({"code": pl.String})
    return Placed(NO_EVENTS, traits, withheld, Lines.of(rows), counts)


def _when_known(rows: pl.DataFrame, block: Events) -> pl.DataFrame:
    """A result follows its sample, and a billing code the discharge. Neither follows the death."""
    if not (block.time and (block.time.delay or block.known_at_discharge)):
        return rows
    own = rows.select(EVENT.latest).to_series()
    if block.time.delay:
        reported = pl.min_horizontal(EVENT.time + block.time.wait, _CLOSE_OF_LIFE)
        reported = pl.when(EVENT.is_date).then(start_of_day(reported)).otherwise(reported)
        is_delayed = pl.col("sampled") & EVENT.time.is_not_null()
        rows = rows.with_columns(time=pl.when(is_delayed).then(reported).otherwise(EVENT.time))
    if block.known_at_discharge:
        waits = pl.col("at_discharge") & (EVENT.time <= END.time) & (END.time != NEVER)
        rows = rows.with_columns(EVENT.moved_to(END, where=waits))
    return rows.with_columns(occurred_at=pl.when(EVENT.latest > own).then(own))


def _from_birth(traits: pl.DataFrame) -> pl.DataFrame:
    return traits.with_columns(time=pl.col("birth_day").cast(TIME), time_is_date=True)


def _kept_from_input(rows: pl.DataFrame, traits: pl.DataFrame, counts: dict[str, int]) -> Placed:
    """These rows join no visit, since a day visit of theirs would tell the model of them."""
    not_yet_known = Reason.OPEN_VISIT.where(IS_KEPT & (EVENT.time == NEVER))
    rows = pl.concat([rows, _from_birth(traits)]).with_columns(
        first_reason("reason", not_yet_known)
    )
    rows = mark_repeats(rows, "subject_id", "code", "time", "time_is_date", *RESULT, *_AS_RECORDED)
    withheld = _withheld(rows.filter(IS_KEPT), is_input=False)
    return Placed(NO_EVENTS, NO_EVENTS, withheld, Lines.of(rows), counts)


def _kept(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.select(*NO_EVENTS.columns, "reason").filter(IS_KEPT).drop("reason")


def _withheld(rows: pl.DataFrame, *, is_input: bool | pl.Expr) -> pl.DataFrame:
    """A code with no time is known at discharge, so in an open stay it is not known at all."""
    visit_start = pl.when(_SLOT.is_not_null()).then("start")
    known = rows.filter(EVENT.time < NEVER).with_columns(visit_start=visit_start, is_input=is_input)
    return known.select(NO_WITHHELD.columns).cast({"code": pl.String})


def _link_counts(rows: pl.DataFrame) -> dict[str, int]:
    has_link, borrowed = IS_KEPT & pl.col("has_link"), pl.col("borrowed")
    timed = IS_KEPT & _SLOT.is_not_null() & EVENT.time.is_not_null()
    return rows.select(
        links=has_link.sum(),
        dangling_links=(has_link & pl.col("unlinked") & ~borrowed).sum(),
        kept_before_others_visit=(has_link & borrowed).sum(),
        timed_in_visit=timed.sum(),
        outside_visit=(timed & (_IS_LATE | (EVENT.latest < START.time))).sum(),
    ).row(0, named=True)


def _in_visits(rows: pl.DataFrame, stays: SettledStays) -> pl.DataFrame:
    """Finds a stay for events that their link gave none, and withholds those of open stays."""
    holds = pl.col("stale_at") > START.time
    holding, hollow = stays.kept.filter(holds), stays.kept.remove(holds)["slot"]
    if len(hollow):
        is_loose = _SLOT.is_in(hollow.implode()) & (EVENT.time < NEVER)
        rows = rows.with_columns(slot=pl.when(~is_loose).then(_SLOT))
    homeless = rows.select(pl.arg_where(IS_KEPT & _SLOT.is_null())).to_series()
    if len(homeless) and len(holding):
        spans = rows.select("subject_id", earliest=EVENT.time, latest=EVENT.latest)[homeless]
        slots = rows["slot"].scatter(homeless, holding_slots(spans, holding))
        rows = rows.with_columns(slots)
    open_slots = stays.kept.filter(END.time == NEVER)["slot"]
    withheld = Reason.OPEN_VISIT.where(_SLOT.is_in(open_slots.implode()))
    return rows.with_columns(first_reason("reason", withheld))


def open_day_visits(events: pl.DataFrame, first_slot: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events, each now with a slot, and the day visits that some of them form."""
    alone = events.filter(_SLOT.is_null()).drop("slot").with_columns(end=close_of_day(EVENT.time))
    days = alone.select("subject_id", "end").unique().with_row_index("slot", first_slot)
    alone = alone.join(days, ["subject_id", "end"], maintain_order="left").select(events.columns)
    return pl.concat([events.filter(_SLOT.is_not_null()), alone]).drop("subject_id"), days


def compact(rows: pl.DataFrame) -> pl.DataFrame:
    """With its texts as Enums, which take a byte or two a row."""
    return rows.with_columns(
        as_enum(rows[name])
        if name == "code" or rows[name].count()
        else pl.lit(None, pl.Enum([])).alias(name)  # a constant is free to gather
        for name in ("code", "value_text", "unit")
    )


def without_repeats(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events by visit, block, code and time, and the `block`, `file` and `line` of repeats.

    A repeat has the visit, code, time and result of another row, in the same block or an earlier
    one. The events that are left do not depend on the order of the files.
    """
    events = compact(events).rechunk()
    key = sequence_keys(events, one_block_a_code=True)
    order = stable_order(key)
    follows = ~opens_run(key[order])
    # Sorting on many columns is slow, so only codes with several rows in a visit go through it.
    contested = follows | np.append(follows[1:], False)
    rows = order[contested]
    filled = [name for name in (*RESULT, "occurred_at") if events[name].count()]
    same = ["key", "time", *filled, "time_is_date"]
    ranked = (
        events.select(*same[1:], "block")[rows]
        .with_columns(time=EVENT.earliest)
        .with_columns(row=rows, key=key[rows])
        .sort(*same, "block", "row")
        .select("row", repeat=pl.all_horizontal(pl.col(same).eq_missing(pl.col(same).shift())))
    )
    order[contested] = ranked["row"].to_numpy()
    repeats = np.zeros(len(order), dtype=bool)
    repeats[contested] = ranked["repeat"].to_numpy()
    return (
        in_sequence(events[order[~repeats]]),
        events.select("block", "file", "line")[order[repeats]],
    )
