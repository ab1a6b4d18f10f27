"""How a run read its tables, which a frozen model needs to read new ones. It needs no Polars."""

import json
from dataclasses import asdict
from typing import Any

from ehrpipe.config.convert import to_tree
from ehrpipe.model.frozen import SECTIONS, Setup
from ehrpipe.model.training_profile import TableProfile, TrainingProfile, unit_shares
from ehrpipe.results import history
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.vocabulary import Vocabulary

CROSSWALK, TRAINING_PROFILE = "crosswalk.parquet", "training-profile.json"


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
