"""`inspect`: one subject's way from source rows to risks. This alone shows patient values."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from ehrpipe.cohort.labelling import per_outcome
from ehrpipe.config.model import ModelSettings
from ehrpipe.durations import in_words, risk_column
from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.results.stored_run import Partition, StoredRun
from ehrpipe.results.subject import Subject
from ehrpipe.sources.buckets import partition_of, stored_part
from ehrpipe.sources.reading import load_part
from ehrpipe.store.folder import Folder
from ehrpipe.tables.moments import Moment
from ehrpipe.tables.tokens import shard_of
from ehrpipe.tensors.labels import CENSORED, COMPETING, OCCURRED
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import pad_windows, plan_windows

Section = tuple[str, pl.DataFrame]

_EVENTS = {CENSORED: "censored", OCCURRED: "outcome", COMPETING: "competing"}


def _readable(rows: pl.DataFrame) -> pl.DataFrame:
    """Dates are shown as dates, and columns with nothing in them are left out."""
    moments = [
        Moment(name.removesuffix("_is_date")) for name in rows.columns if name.endswith("_is_date")
    ]
    rows = rows.with_columns(
        pl.when(moment.is_date)
        .then(moment.time.dt.strftime("%F"))
        .otherwise(moment.time.dt.strftime("%F %T"))
        .alias(moment.name)
        for moment in moments
    ).drop("^.*_is_date$", "subject_id", "death_given", strict=False)
    return rows.select(column.name for column in rows if column.count())


def _source_rows(partition: Partition, subject: pl.Expr) -> Iterator[Section]:
    aside, index = partition.frame("ingest", "set_aside"), partition.index
    for table in partition.run.summary.ledger:
        entry = partition.run.entry(f"read/{table}")
        entry.verified(stored_part(entry, index))
        rows = load_part(entry, index).rows().filter(subject).drop("reason")
        rows = rows.with_columns(file=pl.Series(entry.facts["files"]).gather(rows["file"]))
        reasons = aside.filter(pl.col("table") == table).drop("table")
        rows = rows.join(reasons, ["file", "line"], "left").sort("file", "line")
        if len(rows):
            fate = pl.col("reason").fill_null("kept").alias("fate")
            rest = pl.exclude("file", "line", "reason")
            yield f"Source rows: {table}", _readable(rows.select("file", "line", fate, rest))


def _tensors(shard: Shard, subject_index: int, run: StoredRun) -> pl.DataFrame:
    trained = run.summary.model  # `train --set` may have changed the window since
    model = ModelSettings(**trained["settings"]) if trained else run.config.network
    windows = plan_windows(shard, model.window)
    lines = []
    for number, row in enumerate(np.flatnonzero(windows.subjects == subject_index)):
        padded = pad_windows(shard, windows, np.array([row]))
        for name in ("codes", "ages", "visit_ids", "attention_mask"):
            lines.append((number, name, " ".join(map(str, getattr(padded, name)[0]))))
    return pl.DataFrame(lines, ["window", "tensor", "values"], orient="row")


def _risks(
    scorer: Scorer, subject: Subject, shard: Shard, labels: pl.DataFrame, outcome: int
) -> Iterator[Section]:
    horizons = scorer.outcome_horizons[outcome]
    risks = pl.DataFrame(
        scorer.risks(shard, labels["visit_index"].to_numpy(), outcome),
        list(map(risk_column, scorer.horizons_days)),
        orient="row",
    ).select(map(risk_column, horizons))
    yield (
        "Risk by landmark",
        labels.select("visit_id", "prediction_time").hstack(risks.select(pl.all().round(4))),
    )
    moves = subject.explain(outcome=scorer.outcomes[outcome])
    longest = in_words(max(horizons)).removesuffix("s").replace(" ", "-")
    title = f"Codes and traits that move the last {longest} risk most"
    if len(moves):
        yield title, _readable(moves.with_columns(pl.col("risk_added").round(4)))


def trace(root: Path, subject_id: str, task: str | None = None) -> Iterator[Section]:
    """From the latest run that got as far as tokens, also if it failed validation."""
    out = Folder.open(root)
    record = history.run_to_read(out, task, lambda run: run.has("profile"))
    if record is None:
        raise UsageError(f"{root} has no tokens yet. Run `ehrpipe validate` first.")
    run = StoredRun(out, record)
    partition = run.partitions[partition_of(subject_id, len(run.partitions))]
    subject = pl.col("subject_id") == subject_id
    sources = list(_source_rows(partition, subject))
    if not sources:
        raise UsageError(
            f"--subject: no row of run {record.id} has this ID. Spell it as the source does, "
            "with any leading zeros."
        )
    about = {"run": record.id, "command": record.command, "status": run.summary.status}
    yield "Run", pl.DataFrame(about)
    yield from sources
    visits = partition.frame("ingest", "visits").filter(subject)
    if len(visits):
        shown = visits.select("visit_id", "end", "end_is_date", "age", "is_day_visit")
        yield "Visits", _readable(shown)
    inputs = partition.steps().filter(subject)
    if inputs.is_empty():
        return
    if run.config.step_days:  # from here on, a `visit_id` is one of these
        yield "Steps", _readable(inputs.select("visit_id", "end", "end_is_date", "is_partial"))
    tokens, title = partition.tokens().filter(subject), "Tokens"
    # Inside stays, each landmark is listed with all that it reads.
    if "prediction_time" in tokens.columns and len(tokens):
        last = tokens.select(pl.max("prediction_time")).item()
        tokens = tokens.filter(prediction_time=last).drop("prediction_time")
        title = f"Tokens known at the last landmark, {last:%F %T}"
    yield title, _readable(tokens.drop("visit_end", "is_day_visit"))
    (tokenised := partition.entry("tokens")).verified()
    shard = shard_of(partition.entry("ingest"), tokenised, run.vocabulary)
    yield "Tensors", _tensors(shard, inputs["subject_index"][-1], run)

    outcomes = run.config.task.outcome_names
    labels = partition.frame("labels", "labels").filter(subject)
    labels = per_outcome(labels.lazy(), outcomes).collect()
    for number, name in enumerate(outcomes):
        at_risk = labels.filter(outcome=name)
        shown = at_risk.select(
            "visit_id",
            "prediction_time",
            pl.col("duration_days").round(3 if run.config.task.horizons_of(name)[0] % 1 else 2),
            pl.col("event").replace_strict(_EVENTS, return_dtype=pl.String),
            "split",
        )
        yield f"Labels: {name}", shown
        if run.model and len(at_risk):
            yield from _risks(run.model, Subject(run, subject_id), shard, at_risk, number)
