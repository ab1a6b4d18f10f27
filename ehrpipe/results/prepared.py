"""What a prepared run hands to training and to a frozen model. It needs no Polars."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ehrpipe.config.convert import to_tree
from ehrpipe.config.task import Task
from ehrpipe.errors import DamagedOutputError
from ehrpipe.model.frozen import SECTIONS, FrozenModel, Setup, write_frozen
from ehrpipe.model.profile import TableProfile, TrainingProfile, unit_shares
from ehrpipe.results import history
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.vocabulary import Vocabulary

CROSSWALK, TRAINING_PROFILE = "crosswalk.parquet", "training-profile.json"


@dataclass(frozen=True)
class TrainingData:
    shards: tuple[Entry[Any], ...]
    labels: tuple[Entry[Any], ...]
    vocabulary: Entry[Any]
    task: Task

    @property
    def prepared(self) -> Prepared:
        return Prepared(
            shards=tuple(entry.folder for entry in self.shards),
            labels=tuple(entry.file("labels.parquet") for entry in self.labels),
            vocabulary=self.vocabulary.folder,
            task=self.task.name,
            horizons_days=self.task.horizons_days,
            causes=self.task.causes,
            outcomes=self.task.outcome_names,
            outcome_causes=self.task.outcome_causes,
        )


def training_data(out: Folder, record: Record) -> TrainingData:
    """Every file is hashed first, so that a damaged shard never reaches a model."""
    data = TrainingData(
        tuple(record.entries(out, "shards")),
        tuple(entry.only("labels.parquet") for entry in record.entries(out, "labels")),
        record.entry(out, "vocabulary"),
        history.config_of(record).task,
    )
    for entry in (*data.shards, *data.labels, data.vocabulary):
        entry.verified()
    return data


def _format_1_profile(out: Folder, record: Record) -> TrainingProfile:
    """From its ledger. It did not count subjects per table, so a cautious share stands in."""
    summary, blocks = history.summary_of(record), history.config_of(record).source.events
    unknown = next(check for check in summary.checks if check["name"] == "unknown_codes")
    unknown_share = (unknown["failed"] + 1) / (unknown["total"] + 2)
    tables = {}
    for name in blocks:
        if rows := summary.ledger.get(name, {}).get("kept"):
            rows_each = rows / max(summary.visits or 0, 1)
            tables[name] = TableProfile(rows_each, min(rows_each / 2, 0.5), unknown_share)
    units = (read_table(entry.path("units.arrow")) for entry in record.entries(out, "ingest"))
    counts = (tuple(row.values()) for table in units for row in table.to_pylist())
    bins = Vocabulary.load(record.entry(out, "vocabulary").verified()).bins
    return TrainingProfile(tables, unit_shares(counts, bins), scaled_codes=[])


def _training_profile(out: Folder, record: Record) -> dict[str, Any]:
    entry = record.entry(out, "profile")
    if TRAINING_PROFILE not in entry.files:
        return asdict(_format_1_profile(out, record))
    profile: dict[str, Any] = json.loads(entry.path(TRAINING_PROFILE).read_bytes())
    return profile


def _descriptions(out: Folder, record: Record) -> dict[str, str]:
    if not record.has("describe"):
        return {}
    vocabulary = Vocabulary.load(record.entry(out, "vocabulary").verified())
    known = {*vocabulary.base_codes, *vocabulary.traits}
    rows = read_table(record.entry(out, "describe").path("descriptions.arrow")).to_pylist()
    return {row["code"]: row["description"] for row in rows if row["code"] in known}


def scoring_setup(out: Folder, record: Record) -> tuple[Setup, dict[str, Entry[None]]]:
    """How this run read its tables, and the crosswalks that it used."""
    config = to_tree(history.config_of(record))  # with any keys added since it was stored
    reads = {entry.label.partition("/")[2]: entry for entry in record.entries(out, "read")}
    source = config["source"] | {"splits": None}
    # A table that the model never saw would give nothing but [UNK].
    source["events"] = {name: block for name, block in source["events"].items() if name in reads}
    for name, table in {**source, **source["events"]}.items():
        orders = reads[name].facts.get("day_orders", ()) if name in reads else ()
        # A few rows may not settle whether the day comes first, as the training tables did.
        if len(orders) == 1 and not (table["time_format"] or source["time_format"]):
            table["time_format"] = orders
    for block in source["events"].values():
        block |= {"descriptions": None, "crosswalk": block["crosswalk"] and CROSSWALK}
    sections = {name: config[name] for name in SECTIONS}
    setup = Setup(
        sections | {"source": source},
        {name: entry.facts.get("dialects", {}) for name, entry in reads.items()},
        _training_profile(out, record),
        _descriptions(out, record),
    )
    walks = {
        name: entry.only(CROSSWALK) for name, entry in reads.items() if CROSSWALK in entry.files
    }
    return setup, walks


def _copy_model(out: Folder, record: Record, folder: Path) -> None:
    if record.has("freeze"):
        entry = record.entry(out, "freeze")
        setup = FrozenModel.open(entry.verified()).setup
        write_frozen(folder, entry, setup, {})
    else:  # format 1
        setup, crosswalks = scoring_setup(out, history.trainer_of(out, record))
        setup.settings["model"] = (history.summary_of(record).model or {})["settings"]
        write_frozen(folder, record.entry(out, "train"), setup, crosswalks)


def copy_model(out: Folder, run_id: str | None, folder: Path) -> tuple[FrozenModel, Record]:
    """The named or current model, copied into an empty folder where no `clean` can reach it."""
    record = history.latest_passed(out, "train", run_id)
    try:
        _copy_model(out, record, folder)
    except (DamagedOutputError, FileNotFoundError):
        if history.latest_passed(out, "train", run_id).id == record.id:
            raise
        return copy_model(out, run_id, folder)  # it was replaced and cleaned at this very moment
    return FrozenModel.open(folder), record
