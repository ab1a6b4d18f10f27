"""`export-model`: a model as one zip, less all that tells of its patients or of this machine."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ehrpipe.errors import UsageError
from ehrpipe.facts import ModelFacts, Privacy
from ehrpipe.model.archive import list_files, refuse_unwritable, write_archive
from ehrpipe.model.calibration import RecalibrateFacts
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.training_profile import without_unusual_names
from ehrpipe.registry import history
from ehrpipe.registry.model_copy import find_model, take_model, without_paths
from ehrpipe.registry.withheld_ids import withheld_keys, withhold
from ehrpipe.report.card import describe_rare, training_card, with_site_rates
from ehrpipe.store.entries import digest_of
from ehrpipe.store.folder import Folder
from ehrpipe.tensors.vocabulary import MIN_SUBJECTS

CARD = "model-card.md"


def _rare_entries(model: Scorer) -> dict[str, int] | None:
    """Per kind, the entries that rest on few subjects. None where nobody counted them."""
    if not model.origin:
        return model.about["privacy"]["rare"]
    vocabulary = model.vocabulary
    rare = vocabulary.count_rare(MIN_SUBJECTS)
    asked = history.config_of(history.trainer_of(*model.origin)).vocabulary
    guarded = vocabulary.min_subjects or (1 if asked.from_ else asked.min_subjects)
    if rare and guarded < MIN_SUBJECTS:
        rare["scales"] = len(vocabulary.scales)  # each reaches out to somebody's extreme result
    return rare


def refuse_rare(model: Scorer, *, allow_rare: bool) -> None:
    if not allow_rare and (found := describe_rare(_rare_entries(model))):
        raise UsageError(
            f"{found} Train it again on at least {MIN_SUBJECTS} subjects, with the default "
            "vocabulary.min_subjects, or give --allow-rare (in Python, allow_rare=True)."
        )


def _strip(model: Scorer) -> list[str]:
    """Changes the model's files, but no risk. Gives the settings that it withheld."""
    settings = without_paths(model.settings)
    withhold(settings)
    settings["validation"]["expectations"] = []  # the site's own rules, which may quote any value
    units = model.profile.units
    units |= {code: without_unusual_names(shares) for code, shares in units.items()}
    model.vocabulary = replace(model.vocabulary, subjects=None)  # they say how many had each code
    model.save(model.folder)
    return [".".join(keys) for keys, _ in withheld_keys(settings)]


def as_shared(model: Scorer) -> tuple[ModelFacts, str]:
    """Makes the copy fit to send. Gives what its zip says of it, and its card."""
    privacy = Privacy(rare=_rare_entries(model), withheld=_strip(model))
    about, path = model.about | {"privacy": privacy}, model.folder / CARD
    if model.origin:
        trained = history.summary_of(history.trainer_of(*model.origin))
        card = training_card(trained, model.settings, privacy)
    else:
        card = path.read_text(encoding="utf-8")
    card = with_site_rates(card, about)
    path.write_text(card, encoding="utf-8")
    about.pop("folder", None)  # these two tell of its place at home
    about.pop("promotion", None)
    return about, card


def write_model(model: Scorer, to: Path, mode: int) -> ModelFacts:
    """Gives what the zip says of its model."""
    about = as_shared(model)[0]
    write_archive(model.folder, {"address": model.address, "model": about}, to, mode)
    return about


def write_recalibrated(model: Scorer, fit: RecalibrateFacts, to: Path, mode: int) -> ModelFacts:
    """With a site's factors it is another model. Gives what a summary says of that."""
    model.calibration = model.calibration.at_site(fit.factors)
    model.save(model.folder)
    model.address = f"recalibrate/{digest_of(list_files(model.folder))[:24]}"
    model.about = model.about | {"site_rates": fit.gain}
    return write_model(model, to, mode) | {"folder": to.name}


def export_model(
    root: Path, to: Path, run_id: str | None, *, allow_rare: bool, task: str | None = None
) -> ModelFacts:
    out = Folder.open(root)
    refuse_unwritable(to)
    with tempfile.TemporaryDirectory() as scratch:
        model = take_model(out, run_id, Path(scratch), task)
        refuse_rare(model, allow_rare=allow_rare)
        return write_model(model, to, out.file_mode)


def describe_model(
    path: Path, run_id: str | None, task: str | None = None
) -> tuple[ModelFacts, str, str | None]:
    """As `as_shared`, and then the run that holds the model, unless it is in a zip."""
    with tempfile.TemporaryDirectory() as scratch:
        model = take_model(find_model(path), run_id, Path(scratch), task)
        return *as_shared(model), model.origin[1].id if model.origin else None
