"""The models of formats 1 and 2, as today's. They keep their risks.

Format 1 has BEHRT's files alone, with its offsets in its config. In format 2, half of BEHRT's
logits came from a linear path beside each network. Each becomes a member, with the weight it had.
"""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.numpy

from ehrpipe.config.mapping import Source
from ehrpipe.store.arrow import read_table
from ehrpipe.store.documents import FORMAT_VERSION
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.upgrade.old_summaries import member_weights

Json = dict[str, Any]


def upgraded_files(files: dict[str, bytes]) -> dict[str, bytes]:
    """A model's files by name, or those of a BEHRT that is in no blend."""
    versioned = files.keys() & {"config.json", "blend.json"}
    documents = {name: json.loads(files[name]) for name in versioned}
    if all(document["format_version"] >= 3 for document in documents.values()):
        return files
    config, paths = documents.get("config.json"), list[str]()
    if config:
        documents["config.json"] = config = _config(config)
        tensors = _networks_and_paths(files["model.safetensors"])
        paths = sorted(tensors.keys() - {"model"})
        files = files | {f"{name}.safetensors": content for name, content in tensors.items()}
        if "blend.json" not in documents:
            documents["blend.json"] = config | {"members": ["behrt"], "in_use": ["behrt"]}
            documents["calibration.json"] = {"offsets": [config["offsets"] or [0]], "note": ""}
    blend = documents["blend.json"]
    kept = ("outcomes", "horizons_days", "bin_edges_days", "vocabulary_digest")
    documents["blend.json"] = {key: blend[key] for key in kept} | {
        "outcome_horizons": [blend["horizons_days"]] * len(blend["outcomes"]),
        "weights": member_weights(blend, paths),
    }
    return files | {
        name: json.dumps(document | {"format_version": FORMAT_VERSION}, indent=1).encode()
        for name, document in documents.items()
    }


def _config(config: Json) -> Json:
    if config["format_version"] > 1:
        return config
    return config | {
        "model": config["model"] | {"whole_record": False},
        "outcomes": [config["task"]],
        "outcome_causes": [config["causes"]],
        "networks": 1,
    }


def _networks_and_paths(stored: bytes) -> dict[str, bytes]:
    """By the name of its file, what each holds today. The first network had no prefix."""
    parts: dict[str, Json] = {}
    for name, array in safetensors.numpy.load(stored).items():
        prefix, _, rest = name.partition(".")
        if prefix.startswith("linear"):
            parts.setdefault(f"linear-path-{prefix.removeprefix('linear')}", {})[rest] = array
        else:
            key = name if prefix.startswith("fold") else f"fold0.{name}"
            parts.setdefault("model", {})[key] = array
    return {name: safetensors.numpy.save(arrays) for name, arrays in parts.items()}


def assumed_feeds(mapping: Source, silent_days: Mapping[str, int]) -> Json:
    """In place of the feeds that a profile of format 1 or 2 lacks, given those now silent.

    A tenth of subjects are taken to have each, and one that ended a year ago to have been retired.
    The model's mapping has only the blocks that training read.
    """
    has_deaths = mapping.deaths or any(
        table and (table.death or table.died) for table in (mapping.subjects, mapping.visits)
    )
    hidden = [name for name, block in mapping.events.items() if not block.input]
    return {
        "shares": dict.fromkeys([*hidden, "deaths"] if has_deaths else hidden, 0.1),
        "silent_days": {feed: days for feed, days in silent_days.items() if days > 365},
    }


def rates_from_ledger(out: Folder, record: Record) -> tuple[Json, list[tuple[Any, ...]]]:
    """In place of the profile that format 1 lacks: each table's rates, and the counts of units.

    It did not count subjects per table, so a cautious share stands in.
    """
    summary, tables = record.summary, {}
    unknown = next(check for check in summary["checks"] if check["name"] == "unknown_codes")
    for name in record.config["source"]["events"]:
        if rows := summary["ledger"].get(name, {}).get("kept"):
            rows_each = rows / max(summary["visits"] or 0, 1)
            tables[name] = {
                "rows_each": rows_each,
                "subject_share": min(rows_each / 2, 0.5),
                "unknown_share": (unknown["failed"] + 1) / (unknown["total"] + 2),
            }
    units = (read_table(entry.path("units.arrow")) for entry in record.entries(out, "ingest"))
    return tables, [tuple(row.values()) for table in units for row in table.to_pylist()]
