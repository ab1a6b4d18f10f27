"""Freezes a trained model with the way its run read the tables, which it needs to read new ones.

It needs no Polars.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import CROSSWALK
from ehrpipe.engine.stage import Job, stage
from ehrpipe.model.scoring import write_setup
from ehrpipe.model.stored_files import crosswalk_file
from ehrpipe.model.training_profile import (
    OTHER_UNITS,
    TRAINING_PROFILE,
    UNUSUAL_UNIT,
    TrainingProfile,
    unit_shares,
)
from ehrpipe.registry import history
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.upgrade.old_models import rates_from_ledger
from ehrpipe.tensors.vocabulary import Vocabulary

# Of the config, those that a model holds.
SECTIONS = ("preset", "task", "inputs", "model", "validation", "source")


def _named_if_known(shares: dict[str, float], known: Sequence[str]) -> dict[str, float]:
    """A unit with a scale of its own is never unusual. Any other is too rare to be named."""
    named = {unit: max(share, UNUSUAL_UNIT) for unit, share in shares.items() if unit in known}
    others = [share for unit, share in shares.items() if unit not in known]
    return named | {OTHER_UNITS: round(sum(others), 2)} if others else named


def _training_profile(out: Folder, record: Record, vocabulary: Vocabulary) -> TrainingProfile:
    entry = record.entry(out, "profile")
    if TRAINING_PROFILE in entry.files:
        profile = json.loads(entry.path(TRAINING_PROFILE).read_bytes())
    else:
        tables, counts = rates_from_ledger(out, record)
        profile = {
            "tables": tables,
            "units": unit_shares(counts, vocabulary.bins),
            "scaled_codes": [],
        }
    if vocabulary.other_units is not None:
        for code, shares in profile["units"].items():
            profile["units"][code] = _named_if_known(shares, vocabulary.ranked_units.get(code, ()))
    return TrainingProfile.from_dict(profile)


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
    known |= {entry.rpartition("//")[0] for entry in known}  # the test behind a result in words
    rows = read_table(record.entry(out, "describe").path("descriptions.arrow")).to_pylist()
    return {row["code"]: row["description"] for row in rows if row["code"] in known}


@stage(version=2)
def freeze(
    folder: Path,
    model: Entry[Any],
    settings: dict[str, Any],
    dialects: dict[str, Any],
    profile: TrainingProfile,
    descriptions: dict[str, str],
    crosswalks: Mapping[str, Entry[None]],
) -> None:
    for name in model.files:
        shutil.copyfile(model.path(name), folder / name)
    for table, entry in crosswalks.items():
        shutil.copyfile(entry.path(CROSSWALK), folder / crosswalk_file(table))
    write_setup(folder, settings, dialects, profile, descriptions)


def freezing(out: Folder, record: Record, model: Entry[Any]) -> Job[None]:
    """`record` is the run on whose data the model was trained."""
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
    return freeze(
        model,
        sections | {"source": source},
        {name: _dialects(e.facts.get("dialects", {}), vocabulary) for name, e in reads.items()},
        _training_profile(out, record, vocabulary),
        _descriptions(out, record, vocabulary),
        {name: entry.only(CROSSWALK) for name, entry in reads.items() if CROSSWALK in entry.files},
    )
