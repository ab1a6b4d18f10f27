"""`export-model`: a model as one zip, less all that tells of its patients or of this machine."""

import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ehrpipe.model.archive import refuse_unwritable, write_archive
from ehrpipe.model.frozen import SETUP, FrozenModel
from ehrpipe.model.training_profile import without_unusual_names
from ehrpipe.report import shared_card
from ehrpipe.report.shared_card import MIN_SUBJECTS
from ehrpipe.results import history
from ehrpipe.results.model_copy import (
    ModelCopy,
    find_model,
    mapped_tables,
    take_model,
    without_paths,
)
from ehrpipe.sources.connectors.parts import column_key
from ehrpipe.store.documents import versioned
from ehrpipe.store.folder import Folder
from ehrpipe.tensors.vocabulary import Vocabulary

CARD = "model-card.md"
_OF_THE_FOLDER = ("folder", "promotion")  # what a summary says of a model's place at home


def _drop_listed_ids(settings: dict[str, Any]) -> bool:
    """A `where` on an ID column can list patients or visits. Says whether one did."""
    source, found = settings["source"], False
    for table in mapped_tables(settings):
        ids = (part.get(key, ()) for part in (source, table) for key in ("subject_id", "visit_id"))
        keys = {column_key(column) for columns in ids for column in columns}
        for column, test in list(table.get("where", {}).items()):
            if column_key(column) in keys and any((*test["is"], *test["not"])):
                del table["where"][column]
                found = True
    return found


def _strip(model: FrozenModel) -> dict[str, Any]:
    """Changes the model's files, but no risk. Gives the facts on privacy."""
    settings = without_paths(model.setup.settings)
    dropped = _drop_listed_ids(settings)
    settings["validation"]["expectations"] = []  # the site's own rules, which may quote any value
    units = model.setup.profile["units"]
    units |= {code: without_unusual_names(shares) for code, shares in units.items()}
    (model.folder / SETUP).write_text(versioned(asdict(model.setup)), encoding="utf-8")
    vocabulary = Vocabulary.load(model.folder)
    replace(vocabulary, subjects=None).save(model.folder)  # they say how many had each code
    return {
        "rare": vocabulary.count_rare(MIN_SUBJECTS),
        "queries": len({table["query"] for table in mapped_tables(settings)} - {None}),
        "dropped_filters": dropped,
    }


def as_shared(model: ModelCopy) -> tuple[dict[str, Any], str]:
    """Makes the copy fit to send. Gives what its zip says of it, and its card."""
    about, path = model.about, model.frozen.folder / CARD
    if model.origin:
        trained = history.summary_of(history.trainer_of(*model.origin))
        about = about | {"privacy": _strip(model.frozen)}
        card = shared_card.training_card(trained, model.frozen.setup.settings, about["privacy"])
    else:
        card = path.read_text(encoding="utf-8")
    card = shared_card.with_site_rates(card, about)
    path.write_text(card, encoding="utf-8")
    return {key: value for key, value in about.items() if key not in _OF_THE_FOLDER}, card


def write_model(model: ModelCopy, to: Path, mode: int) -> dict[str, Any]:
    """Gives what the zip says of its model."""
    about = as_shared(model)[0]
    write_archive(model.frozen.folder, {"address": model.address, "model": about}, to, mode)
    return about


def export_model(root: Path, to: Path, run_id: str | None) -> dict[str, Any]:
    out = Folder.open(root)
    refuse_unwritable(to)
    with tempfile.TemporaryDirectory() as scratch:
        return write_model(take_model(out, run_id, Path(scratch)), to, out.file_mode)


def describe_model(path: Path, run_id: str | None) -> tuple[dict[str, Any], str, str | None]:
    """As `as_shared`, and then the run that holds the model, unless it is in a zip."""
    with tempfile.TemporaryDirectory() as scratch:
        model = take_model(find_model(path), run_id, Path(scratch))
        return *as_shared(model), model.origin[1].id if model.origin else None
