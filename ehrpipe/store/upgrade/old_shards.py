"""The shards, labels and vocabularies of formats 1 and 2.

Shards and labels need no change. A shard of format 1 lacks every optional array, so each reads as
its default, and a label file of format 1 is one with a single outcome.

`Vocabulary.load` calls this from the layer below, so this file imports nothing of ehrpipe's.
"""

from typing import Any

# Format 1 knew codes and bins alone, and the shards that are made for its models must too.
_LACKING_IN_FORMAT_1 = {
    "bins_only": True,
    "scales": {},
    "units": {},
    "free_text": {},
    "traits": [],
    "visit_kinds": ["[UNKNOWN]", "[DAY VISIT]", "[IN PROGRESS]"],
}
# Format 2 ranked all of a code's units as one, and kept entries however few subjects had them.
_LACKING_IN_FORMAT_2 = {
    "bins_only": False,
    "other_units": None,
    "subjects": None,
    "min_subjects": None,
    "rare_share": 0,
}


def upgraded_vocabulary(document: dict[str, Any]) -> dict[str, Any]:
    """The contents of vocabulary.json. Its digest stays the same, so its models still open."""
    if document["format_version"] == 1:
        return _LACKING_IN_FORMAT_2 | _LACKING_IN_FORMAT_1 | document
    if document["format_version"] == 2:
        return _LACKING_IN_FORMAT_2 | document
    return document
