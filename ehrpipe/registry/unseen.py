"""unseen: an evaluation's labels, in which only what is new to the model is held out."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from ehrpipe.cohort.worklist import find_end
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.registry import history
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.stage_frames import read_frame, verified_frame, write_frame
from ehrpipe.tensors.labels import CENSORED

_TIME = pl.col("prediction_time")
# Two sites may use the same IDs. Two exports of one site may give a birth more or less exactly.
_IDENTITY = ["subject_id", pl.col("birth").dt.year().alias("birth_year")]


@dataclass(frozen=True)
class UnseenFacts:
    learnt_from: int  # landmarks


def _trained_on(out: Folder, trainer: Record) -> pl.DataFrame:
    labels = pl.concat(verified_frame(e, "labels") for e in trainer.entries(out, "labels"))
    if trainer.has("pretrain"):  # which read every step, whether or not the task has it
        futures = trainer.entry(out, "futures")
        steps = pl.read_parquet([futures.path(name) for name in futures.files], glob=False)
        labels = pl.concat([labels, steps], how="diagonal_relaxed")
    return labels


def end_of_labels(labels: pl.DataFrame) -> datetime:
    """The last landmark or outcome, but for stray dates. Follow-up may be said to go on longer."""
    times = [labels.select("subject_id", time=_TIME)]
    for event in labels.select(pl.col(r"^event(_\d+)?$")).columns:
        seconds = pl.col(event.replace("event", "duration_days")).cast(pl.Float64) * 86_400
        ended = labels.filter(pl.col(event) > CENSORED)
        times.append(ended.select("subject_id", time=_TIME + pl.duration(seconds=seconds.round())))
    return find_end(pl.concat(times)).time


def learnt_until(out: Folder, trainer: Record) -> datetime:
    """The model cannot have seen the fate of any later landmark."""
    return end_of_labels(_trained_on(out, trainer).filter(pl.col("split") != "held_out"))


def learnt_subjects(out: Folder, record: Record) -> Digested[pl.DataFrame]:
    """The subjects of `train` and `tuning`, each with the time until which their fate was learnt.

    After the training data, a known subject's landmark is what the model was made for.
    """
    trainer = history.trainer_of(out, record)
    labels = _trained_on(out, trainer)
    people = pl.concat(verified_frame(e, "subjects") for e in trainer.entries(out, "ingest"))
    followed = pl.duration(days=pl.max_horizontal(r"^duration_days(_\d+)?$"))
    learnt = (
        labels.with_columns(until=pl.min_horizontal(_TIME + followed, _TIME.max()))
        .filter(pl.col("split") != "held_out")
        .group_by("subject_id")
        .agg(pl.max("until"), learnt_in=pl.first("split"))
        .join(people.select(_IDENTITY), "subject_id")
    )
    return Digested(digest_of(trainer.of("ingest", "labels", "pretrain")), learnt)


def mark_learnt(labels: pl.DataFrame, subjects: pl.DataFrame, learnt: pl.DataFrame) -> pl.DataFrame:
    """The landmarks that the model learnt from get the split in which it did so."""
    known = learnt.join(subjects.select(_IDENTITY), ["subject_id", "birth_year"])
    split = pl.when(pl.col("until") >= _TIME).then("learnt_in").otherwise("split")
    rows = labels.join(known, "subject_id", "left", maintain_order="left")
    return rows.with_columns(split=split).select(labels.columns)


@stage(version=1)
def unseen(
    folder: Path, labels: Entry[None], records: Entry[None], learnt: Digested[pl.DataFrame]
) -> UnseenFacts:
    rows = mark_learnt(read_frame(labels, "labels"), read_frame(records, "subjects"), learnt.value)
    write_frame(rows, folder, "labels")
    return UnseenFacts(int((rows["split"] != "held_out").sum()))
