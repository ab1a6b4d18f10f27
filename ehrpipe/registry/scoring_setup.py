"""How a run read its tables, which a frozen model needs to read new ones. It needs no Polars."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ehrpipe.config.convert import to_tree
from ehrpipe.model.frozen import SECTIONS, Setup
from ehrpipe.model.training_profile import (
    OTHER_UNITS,
    UNUSUAL_UNIT,
    TableProfile,
    TrainingProfile,
    unit_shares,
)
from ehrpipe.registry import history
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.vocabulary import Vocabulary

CROSSWALK, TRAINING_PROFILE = "crosswalk.parquet", "training-profile.json"


def _format_1_profile(out: Folder, record: Record, vocabulary: Vocabulary) -> TrainingProfile:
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
    return TrainingProfile(tables, unit_shares(counts, vocabulary.bins), scaled_codes=[])


def _named_if_known(shares: dict[str, float], known: Sequence[str]) -> dict[str, float]:
    """A unit with a scale of its own is never unusual. Any other is too rare to be named."""
    named = {unit: max(share, UNUSUAL_UNIT) for unit, share in shares.items() if unit in known}
    others = [share for unit, share in shares.items() if unit not in known]
    return named | {OTHER_UNITS: round(sum(others), 2)} if others else named


def _training_profile(out: Folder, record: Record, vocabulary: Vocabulary) -> dict[str, Any]:
    entry = record.entry(out, "profile")
    if TRAINING_PROFILE not in entry.files:
        return asdict(_format_1_profile(out, record, vocabulary))
    profile: dict[str, Any] = json.loads(entry.path(TRAINING_PROFILE).read_bytes())
    if vocabulary.other_units is not None:
        for code, shares in profile["units"].items():
            profile["units"][code] = _named_if_known(shares, vocabulary.ranked_units.get(code, ()))
    return profile


def _dialects(found: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
    """A key such as `time|LAB//` is for a family of codes, and must not name a rare one."""
    known = (*vocabulary.codes, *vocabulary.traits)
    return {
        key: dialect
        for key, dialect in found.items()
        if any(code.startswith(key.partition("|")[2]) for code in known)
    }


def _descriptions(out: Folder, record: Record, vocabulary: Vocabulary) -> dict[str, str]:
    if not record.has("describe"):
        return {}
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
    vocabulary = Vocabulary.load(record.entry(out, "vocabulary").verified())
    setup = Setup(
        sections | {"source": source},
        {
            name: _dialects(entry.facts.get("dialects", {}), vocabulary)
            for name, entry in reads.items()
        },
        _training_profile(out, record, vocabulary),
        _descriptions(out, record, vocabulary),
    )
    walks = {
        name: entry.only(CROSSWALK) for name, entry in reads.items() if CROSSWALK in entry.files
    }
    return setup, walks
