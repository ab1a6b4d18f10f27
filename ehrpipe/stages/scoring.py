"""`predict`: new tables through a model's frozen mapping, bins and vocabulary, and its gate."""

import copy
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.convert import to_tree
from ehrpipe.config.layers import Layer, override_layer, preset_layer
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.report.page import render_report
from ehrpipe.sources.connectors import list_parts
from ehrpipe.stages import stored
from ehrpipe.stages.builder import Builder, Execute, Say, refuse_unused_cluster, run_here
from ehrpipe.stages.judging import FAULTY_ROWS, FORMULA_START, REJECTS
from ehrpipe.stages.plan import Plan, own_layers, plan_from
from ehrpipe.stages.preparation import judge_delivery, write_shards
from ehrpipe.stages.publishing import PREDICTIONS
from ehrpipe.stages.reading import CROSSWALK
from ehrpipe.stages.request import Request
from ehrpipe.stages.summary import Summary, finished, new_summary
from ehrpipe.store import records
from ehrpipe.store.documents import copy_file, read_document, to_json, write_text
from ehrpipe.store.entries import Entry, Facts, Job
from ehrpipe.store.folder import MARKER, Folder
from ehrpipe.store.records import Record

_FROZEN = ("task", "vocabulary", "model", "splits")
_ADJUSTABLE = ("validation", "execution", "scoring", "output")


@dataclass(frozen=True)
class Scoring:
    model: Path  # an output folder
    to: Path
    latest_only: bool = False
    embeddings: bool = False


def _without_outcomes(source: dict[str, Any], horizon: int) -> dict[str, Any]:
    """Deaths are read where they are given, so that the dead are not scored, but are not needed."""
    source = copy.deepcopy(source)
    for table in filter(None, (source["subjects"], source["visits"])):
        if table["death"]:
            table["death"]["column"] = [f"{c.removesuffix('?')}?" for c in table["death"]["column"]]
    return source | {"splits": None, "follow_up_ends": {"days_after_landmark": horizon}}


def _frozen_layer(out: Folder, record: Record, model: Entry) -> Layer:
    config = to_tree(stored.stored_config(record))  # with any keys added since it was stored
    source = _without_outcomes(config["source"], max(config["task"]["horizons_days"]))
    # A table that the model never saw would give nothing but [UNK].
    source["events"] = {n: b for n, b in source["events"].items() if f"read/{n}" in record.outputs}
    # A few rows may not settle whether the day comes first, as the training tables did.
    for name, table in {**source, **source["events"]}.items():
        if f"read/{name}" in record.outputs and table and "file" in table:
            orders = record.entry(out, f"read/{name}").facts["day_orders"]
            if len(orders) == 1 and not (table["time_format"] or source["time_format"]):
                table["time_format"] = orders
    for name, block in source["events"].items():
        block["descriptions"] = None
        if block["crosswalk"]:
            block["crosswalk"] = str(record.entry(out, f"read/{name}").path(CROSSWALK))
    # Thresholds and expectations may name tables and outcomes that scoring does not have.
    validation = config["validation"] | {
        "thresholds": {
            name: limits
            for name, limits in config["validation"]["thresholds"].items()
            if name.partition(":")[2] in ("", "subjects", "visits", *source["events"])
        },
        "expectations": [e for e in config["validation"]["expectations"] if e["table"] != "labels"],
    }
    tree = {
        "preset": config["preset"],
        "source": source,
        "task": config["task"],
        "model": model.facts["settings"],
        "validation": validation,
        "vocabulary": {"from": str(model.folder)},
    }
    return Layer(f"the model of run {record.id}", tree)


def plan_scoring(request: Request, scoring: Scoring) -> tuple[Plan, Record, Entry]:
    if scoring.to.suffix.lower() not in (".parquet", ".csv") or scoring.to.is_dir():
        raise UsageError(f"--to {scoring.to}: give a file that ends in .parquet or .csv.")
    if (
        scoring.to.name in (PREDICTIONS, REJECTS, FAULTY_ROWS)
        and (scoring.to.parent / MARKER).exists()
    ):
        raise UsageError(f"--to {scoring.to}: that file belongs to the run. Choose another name.")
    files, overrides = list_parts(request.data), override_layer(request.overrides)
    for section in (*(s for s in _FROZEN if s in overrides.tree), *["task"] * bool(request.task)):
        raise UsageError(f"{section}: this is fixed by the model. Train another to change it.")
    # Of a config that merely lies with the data, the mapping gives way to the model's.
    usable = (*_ADJUSTABLE, "source") if request.config else _ADJUSTABLE
    own = [
        replace(layer, tree={key: value for key, value in layer.tree.items() if key in usable})
        for layer in own_layers(request)
    ]
    pins = [
        layer.tree["scoring"]["model"]
        for layer in (*own, overrides)
        if layer.gives(("scoring", "model"))
    ]
    out = Folder.open(scoring.model)
    record = stored.good_run(out, "train", str(pins[-1]) if pins and pins[-1] else None)
    model = record.entry(out, "train")
    model.verified()
    layers = [_frozen_layer(out, record, model), *own, overrides]
    if request.preset and request.preset != record.config["preset"]:
        layers[0] = replace(layers[0], tree=layers[0].tree | preset_layer(request.preset).tree)
    plan = plan_from(layers, files, scoring=True)
    return plan, record, model


def _for_spreadsheets(rows: pl.DataFrame) -> pl.DataFrame:
    """An ID that starts like a formula gets a leading apostrophe. A negative number is safe."""
    subject = pl.col("subject_id")
    guarded = subject.str.replace(FORMULA_START, "'$1")
    rows = rows.with_columns(
        pl.when(subject.str.contains(r"^-\d+$")).then(subject).otherwise(guarded)
    )
    if "embedding" not in rows.columns:
        return rows
    width = rows["embedding"].arr.len().first() or 0
    parts = (pl.col("embedding").arr.get(i).alias(f"embedding_{i}") for i in range(int(str(width))))
    return rows.with_columns(parts).drop("embedding")


def _score(
    model: Entry, device: str, partitions: list[tuple[Path, Path]], scoring: Scoring, folder: Path
) -> Facts:
    from ehrpipe.stages.risks import risk_tables

    tables: Iterator[Any] = risk_tables(
        model.verified(),
        device,
        partitions,
        ["subject_id", "prediction_time"],
        latest_only=scoring.latest_only,
        embeddings=scoring.embeddings,
    )
    rows = pl.concat(pl.DataFrame(table) for table in tables).sort(
        "subject_id", maintain_order=True
    )
    if scoring.to.suffix.lower() == ".csv":
        _for_spreadsheets(rows).write_csv(folder / "scores")
    else:
        rows.write_parquet(folder / "scores", metadata={"ehrpipe_model": model.address})
    return {"rows": len(rows)}


def _pin(out: Folder, record: Record) -> None:
    """`clean` cannot see the config that names a model, so its use leaves a pin."""
    with suppress(OSError):  # a model's folder may be read-only
        records.pin(out, f"scoring-{record.id}", record.id)


def _earlier_model(to: Path) -> str | None:
    """The run whose model made the scores that a failed scoring leaves in place."""
    with suppress(DamagedOutputError):
        if to.exists():
            return read_document(to.with_suffix(".summary.json")).get("scores_from_run")
    return None


def predict(
    request: Request, scoring: Scoring, say: Say = lambda _: None, execute: Execute = run_here
) -> Summary:
    """Beside the scores go NAME.report.html and NAME.summary.json, which names the model used."""
    to = scoring.to.resolve()
    plan, record, model = plan_scoring(request, scoring)
    config = plan.config
    refuse_unused_cluster(execute, config.execution)
    trained_in = record.summary["model"]["run"]
    say(f"Using the model of run {trained_in}")
    if config.scoring.model:
        _pin(Folder.open(scoring.model), record)
    work = Folder.create(
        to.with_name(f".{to.name}.work"), shared=bool(config.output.shared_with_group)
    )
    with work.locked("predict", config.output.wait_seconds, say):
        try:
            builder = Builder(work, execute, say, workers=config.execution.workers)
            judged = judge_delivery(plan, builder, None, accept_drift=False, data_docs=False)
            summary = new_summary(trained_in, "predict", config) | judged.summary
            summary |= {"outcomes": None, "scored": None, "scores_from_run": _earlier_model(to)}
            summary["model"] = record.summary["model"]
            if judged.built and not judged.error:
                shards = write_shards(judged.built, builder)
                labels = (part.labels.folder / "labels.parquet" for part in judged.built.partitions)
                pairs = [(shard.folder, file) for shard, file in zip(shards, labels, strict=True)]
                build = partial(_score, model, config.training.device, pairs, scoring)
                inputs = {
                    "model": model.digest(),
                    "scoring": repr(scoring),
                    "data": dict(builder.outputs),
                }
                scores = builder.one(Job("predict", "", inputs, build))
                copy_file(scores.folder / "scores", to, work.file_mode)
                summary |= {"scored": scores.facts["rows"], "scores_from_run": trained_in}
            summary = finished(summary, builder, judged.error)
            report = to.with_suffix(".report.html")
            write_text(report, render_report(summary), work.file_mode)
            write_text(to.with_suffix(".summary.json"), to_json(summary), work.file_mode)
            if "rejects" in builder.outputs:
                faulty = work.root / "store" / builder.outputs["rejects"] / FAULTY_ROWS
                copy_file(faulty, to.with_suffix(".faulty_rows.csv"), work.file_mode)
        finally:
            for path in work.root.iterdir():
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
    shutil.rmtree(work.root, ignore_errors=True)
    if judged.error:
        raise type(judged.error)(f"{judged.error}\nReport: {report}")
    return summary
