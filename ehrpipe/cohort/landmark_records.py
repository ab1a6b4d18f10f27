"""What was known at a landmark that is not a visit's end.

Such a landmark gets a record of its own: the visits that had ended, and one open visit that ends at
the landmark and holds whatever else was known. Nothing later is in the record, so no encoder can
see it. A landmark at a visit's end needs none of this, since its input is a prefix of the timeline.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.partition import (
    KNOWN,
    LANDMARK,
    VISIBLE_AT,
    PartitionTables,
    holding,
    partition_tables,
    refuse_too_many,
)
from ehrpipe.config.settings import VocabularySettings
from ehrpipe.engine.stage import stage
from ehrpipe.indices import Indices, spans, stable_order
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import RECORD_VISITS, Frames, InMemory, read_frame
from ehrpipe.tables.code_enums import as_enum
from ehrpipe.tables.events import RESULT, compact
from ehrpipe.tables.fit_vocabulary import (
    TrainRows,
    VocabularyFacts,
    attainable,
    fit_vocabulary,
    store_vocabulary,
)
from ehrpipe.tables.moments import END, EVENT, NEVER, START, age_years
from ehrpipe.tables.splits import SplitRule
from ehrpipe.tables.tokens import TokenFacts, token_rows
from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import Vocabulary

# Open visits are summarised so many events at a time, which bounds memory.
_CHUNK_EVENTS = 2_000_000
_EVENT = ("block", "code", *RESULT, KNOWN.name, f"{KNOWN.name}_is_date")
_AS_TEXT = pl.col("code", "value_text", "unit").cast(pl.String)


def _count_before(rows: pl.DataFrame, probes: pl.DataFrame, *, ties: bool) -> Indices:
    """How many rows come before each probe. Both hold a subject and a time, `rows` in order."""
    if rows.is_empty():
        return np.zeros(len(probes), dtype=np.int64)
    (subject, time), (probe_subject, probe_time) = rows.get_columns(), probes.get_columns()
    # One integer holds both, as ranks: the times themselves would leave no room for the subject.
    subjects, times = subject.unique(maintain_order=True), np.unique(time.to_numpy())
    step = len(times) + 1
    keys = subject.rle_id().to_numpy().astype(np.int64) * step
    keys += np.searchsorted(times, time.to_numpy())
    owner = subjects.search_sorted(probe_subject).to_numpy().astype(np.int64)
    rank = np.searchsorted(times, probe_time.to_numpy(), side="right" if ties else "left")
    has_rows = probe_subject.is_in(subjects.implode()).to_numpy()
    return np.asarray(np.searchsorted(keys, owner * step + rank * has_rows))


def _events_at(unfinished: pl.DataFrame, landmarks: int) -> Indices:
    """How many of these events each landmark knows."""
    first, stop = (np.bincount(unfinished[e], minlength=landmarks + 1) for e in ("first", "stop"))
    return np.cumsum(first - stop)[:-1]


def _unfinished(tables: PartitionTables, landmarks: pl.DataFrame) -> pl.DataFrame:
    """The events that some landmark knows while their visit has not ended.

    They belong to the open visits of the landmarks from row `first` up to row `stop`.
    """
    times = landmarks.select("subject_id", LANDMARK.name)

    def with_range(rows: pl.DataFrame, since: pl.Expr) -> pl.DataFrame:
        first = _count_before(times, rows.select("subject_id", since.alias("at")), ties=False)
        stop = _count_before(times, rows.select("subject_id", "visit_end"), ties=False)
        return rows.with_columns(first=first, stop=stop).filter(pl.col("first") < pl.col("stop"))

    visits = tables.visits.select("subject_id", visit_start="start", visit_end="end")
    reached = with_range(visits.with_row_index(), pl.col("visit_start"))["index"]
    events = tables.events.filter(pl.col("visit_index").is_in(reached.implode())).collect()
    placed = events.select(_EVENT).hstack(visits[events["visit_index"]]).with_columns(_AS_TEXT)
    withheld = tables.withheld.filter("is_input").with_columns(
        *EVENT.renamed(KNOWN.name), visit_end=NEVER
    )
    both = pl.concat([placed, withheld.select(placed.columns)]).with_columns(KNOWN.renamed("time"))
    return with_range(both, VISIBLE_AT).select("subject_id", *_EVENT, "first", "stop")


def _layout(
    tables: PartitionTables, landmarks: pl.DataFrame, unfinished: pl.DataFrame
) -> pl.DataFrame:
    """For each landmark: its `ended` visits from `first_visit` on, and its open visit, if any."""
    ends = tables.visits.select("subject_id", "end")
    first = _count_before(ends, landmarks.select("subject_id", at=pl.datetime(1, 1, 1)), ties=False)
    stop = _count_before(ends, landmarks.select("subject_id", LANDMARK.name), ties=True)
    just_before = _count_before(ends, landmarks.select("subject_id", LANDMARK.name), ties=False)
    has_events = _events_at(unfinished, len(landmarks)) > 0
    # Whether a stay will ever be closed is not known yet, so every stay goes stale alike.
    stays = tables.stays.select(
        "subject_id", "start", since=START.latest, until=pl.min_horizontal("end", "stale_at")
    )
    start = holding(landmarks, stays)["start"]
    return pl.DataFrame(
        {
            "first_visit": first,
            "ended": stop - first,
            # At the very end of a visit, with nothing else going on, that visit is the last.
            "has_open": (stop == just_before) | has_events | start.is_not_null().to_numpy(),
            "start": start.fill_null(landmarks[LANDMARK.name]),
        }
    )


def with_record_indices(landmarks: pl.DataFrame, tables: PartitionTables) -> pl.DataFrame:
    """Adds where in the shard each landmark's record, and the record's last visit, will be."""
    layout = _layout(tables, landmarks, _unfinished(tables, landmarks))
    visits = pl.col("ended") + pl.col("has_open")
    refuse_too_many(layout.select(visits.sum()).item(), "visits")
    return landmarks.hstack(
        layout.select(
            subject_index=pl.int_range(pl.len()),
            visit_index=visits.cum_sum() - 1,
            visit_id=visits - 1,
        )
    )


def _open_visits(
    tables: PartitionTables, landmarks: pl.DataFrame, layout: pl.DataFrame
) -> pl.DataFrame:
    """One for each landmark, with the columns of `visits`, whether or not its record uses it."""
    births = tables.subjects.select("subject_id", "birth")
    rows = (
        landmarks.select("subject_id", *LANDMARK.renamed("end"))
        .join(births, "subject_id", "left", maintain_order="left")
        .with_columns(layout["start"], age_years=age_years(END.time), is_day_visit=False)
        .with_columns(age=pl.col("age_years").clip(0, TOP_AGE).cast(pl.UInt8))
        .drop("birth")
    )
    return pl.concat([tables.visits.clear(), rows], how="diagonal")


def _open_events(unfinished: pl.DataFrame, first: int, stop: int) -> pl.DataFrame:
    """The events of these landmarks' open visits, which `visit_index` counts from 0."""
    rows = unfinished.filter(pl.col("first") < stop, pl.col("stop") > first)
    since = rows["first"].clip(lower_bound=first).to_numpy() - first
    counts = rows["stop"].clip(upper_bound=stop).to_numpy() - first - since
    visit, source = spans(since, counts), np.repeat(np.arange(len(rows)), counts)
    order = stable_order(visit)
    events = rows.select(*_EVENT, "same")[source[order]].with_columns(
        visit_index=pl.Series(visit[order], dtype=pl.UInt32)
    )
    if not rows["same"].is_unique().all():
        events = events.filter(pl.struct("visit_index", "same").is_first_distinct())
    return events.drop("same")


def _numbered(unfinished: pl.DataFrame) -> pl.DataFrame:
    """Equal results share `same`. In one open visit they are repeats, as in any other visit."""
    same = pl.struct("subject_id", *_EVENT[1:]).rle_id()
    rows = compact(unfinished).sort("subject_id", *_EVENT[1:], "block")
    return rows.with_columns(same=same)


def _chunks(unfinished: pl.DataFrame, landmarks: int) -> Iterator[tuple[int, int]]:
    chunk = np.cumsum(_events_at(unfinished, landmarks)) // _CHUNK_EVENTS
    return pairwise([0, *(np.flatnonzero(np.diff(chunk)) + 1).tolist(), landmarks])


def record_tokens(
    tables: PartitionTables, landmarks: pl.DataFrame, vocabulary: Vocabulary
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The visits and the token rows of every landmark's record.

    An ended visit is summarised once, and its tokens are copied to each record that holds it.
    """
    unfinished = _unfinished(tables, landmarks)
    layout = _layout(tables, landmarks, unfinished)
    opened, unfinished = _open_visits(tables, landmarks, layout), _numbered(unfinished)
    first, ended = layout["first_visit"].to_numpy(), layout["ended"].to_numpy()
    is_used = pl.col("visit_index").is_in(pl.Series(np.unique(spans(first, ended))).implode())
    parts = [token_rows(tables.visits, tables.events.filter(is_used).collect(), vocabulary)]
    for start, stop in _chunks(unfinished, len(landmarks)):
        rows = token_rows(opened[start:stop], _open_events(unfinished, start, stop), vocabulary)
        parts.append(rows.with_columns(pl.col("visit_index") + len(tables.visits) + start))
        refuse_too_many(sum(map(len, parts[1:])), "or more tokens")
    tokens = pl.concat(part.with_columns(pl.col("code").cast(pl.String)) for part in parts)
    tokens = tokens.with_columns(as_enum(tokens["code"]))

    # `source` is each record's visits as rows of the ended visits followed by the open ones.
    has_open = layout["has_open"].to_numpy()
    sizes = ended + has_open
    source = spans(first, sizes)
    source[(np.cumsum(sizes) - 1)[has_open]] = len(tables.visits) + np.flatnonzero(has_open)
    visits = pl.concat([tables.visits, opened])[source].with_columns(
        subject_index=pl.Series(np.repeat(np.arange(len(sizes)), sizes), dtype=pl.Int32),
        visit_id=pl.Series(spans(np.zeros_like(sizes), sizes), dtype=pl.Int32),
        is_open=source >= len(tables.visits),
    )
    offsets = np.searchsorted(tokens["visit_index"].to_numpy(), [source, source + 1])
    counts = offsets[1] - offsets[0]
    refuse_too_many(int(counts.sum()), "tokens")
    visit_index = pl.Series("visit_index", np.repeat(np.arange(len(visits)), counts), pl.UInt32)
    places = visits.select("subject_index", "visit_id")[visit_index]
    return visits, tokens[spans(offsets[0], counts)].with_columns(visit_index, *places)


def _rows_learnt_from(
    tables: PartitionTables, labels: pl.DataFrame, *, at_visit_ends: bool
) -> TrainRows:
    """What each subject's last `train` landmark knows, which is all that training will see."""
    last = labels.filter(split="train").unique("subject_id", keep="last", maintain_order=True)
    if at_visit_ends:
        counts = last["visit_id"].to_numpy().astype(np.int64) + 1
        in_train = np.zeros(len(tables.visits), dtype=bool)
        in_train[spans(last["visit_index"].to_numpy() + 1 - counts, counts)] = True
        return TrainRows.of(
            tables.visits, tables.events.collect(), tables.traits, pl.Series(in_train)
        )

    unfinished = _unfinished(tables, last)
    layout = _layout(tables, last, unfinished)
    in_train = np.zeros(len(tables.visits), dtype=bool)
    in_train[spans(layout["first_visit"].to_numpy(), layout["ended"].to_numpy())] = True
    pending = _open_events(_numbered(unfinished), 0, len(last))
    events = [
        tables.events.filter(pl.col("visit_index").is_in(np.flatnonzero(in_train))).collect(),
        pending.with_columns(pl.col("visit_index") + len(tables.visits)),
    ]
    visits = pl.concat([tables.visits, _open_visits(tables, last, layout)])
    return TrainRows.of(
        visits.with_columns(subject_index=pl.col("subject_id").rank("dense").cast(pl.Int32)),
        compact(
            pl.concat(rows.select("visit_index", *_EVENT).with_columns(_AS_TEXT) for rows in events)
        ),
        tables.traits,
        pl.Series(np.append(in_train, layout["has_open"].to_numpy())),
    )


def vocabulary_of_landmarks(
    kept: Sequence[Frames[Any]],
    settings: VocabularySettings,
    labels: Sequence[Frames[Any]],
    at_visit_ends: bool,
) -> Vocabulary:
    """Where `train` is not whole subjects at their visits' ends, only what its landmarks know."""

    def train_rows() -> Iterator[TrainRows]:
        for rows, labelled in zip(kept, labels, strict=True):
            landmarks = read_frame(labelled, "labels")
            yield _rows_learnt_from(partition_tables(rows), landmarks, at_visit_ends=at_visit_ends)

    splits = (read_frame(labelled, "labels", "subject_id", "split") for labelled in labels)
    return fit_vocabulary(train_rows(), train_rows(), train_rows(), attainable(settings, splits))


def tokenise_landmarks(
    kept: Frames[Any], vocabulary: Vocabulary, splits: SplitRule, labels: Frames[Any]
) -> InMemory[TokenFacts]:
    visits, rows = record_tokens(partition_tables(kept), read_frame(labels, "labels"), vocabulary)
    frames = {RECORD_VISITS: visits, "tokens": rows, "subjects": splits.subjects(kept)}
    return InMemory(frames, TokenFacts(len(rows)))


@stage(version=4, name="vocabulary")
def fit_to_landmarks(
    folder: Path,
    kept_rows: Sequence[Entry[None]],
    settings: VocabularySettings,
    labels: Sequence[Entry[None]],
    at_visit_ends: bool,
) -> VocabularyFacts:
    fitted = vocabulary_of_landmarks(kept_rows, settings, labels, at_visit_ends)
    return store_vocabulary(fitted, folder)


@stage(version=4, name="tokens")
def landmark_tokens(
    folder: Path,
    kept_rows: Entry[None],
    vocabulary: Entry[Any],
    splits: SplitRule,
    landmarks: Entry[None],
) -> TokenFacts:
    known = Vocabulary.load(vocabulary.folder)
    return tokenise_landmarks(kept_rows, known, splits, landmarks).store(folder)
