"""Whether a new model is about as good as the current one, on landmarks new to both."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import CROSSWALK
from ehrpipe.durations import in_words, parse_days
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.evaluation.censoring import Floats
from ehrpipe.evaluation.label_arrays import (
    Landmarks,
    landmark_keys,
    predicted_risks,
    read_landmarks,
)
from ehrpipe.evaluation.metrics import estimate_metrics, shortfall
from ehrpipe.facts import Estimate
from ehrpipe.registry import history
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import NOT_AT_RISK, read_labels

# The estimate may lose one margin. Its interval may reach this many, or the data cannot tell.
INTERVAL_MARGINS = 3

Result = Literal["not worse", "cannot tell", "worse", "clearly worse"]


@dataclass(frozen=True)
class Gain:
    """Of the new model over the current one. Positive is better."""

    what: str
    estimate: Estimate

    def __str__(self) -> str:
        return "{} {value:+.3f} ({low:+.3f} to {high:+.3f})".format(self.what, **self.estimate)


def _gains(
    landmarks: Landmarks, new: Floats, current: Floats, outcome: int, days: float, name: str
) -> Iterator[Gain]:
    rows = landmarks.at_risk(outcome)
    known, subjects = landmarks[rows].outcomes(outcome, days), landmarks.person[rows]
    if shortfall(known, subjects):
        return
    found = estimate_metrics(new[rows], known, subjects, rivals={"current": current[rows]})
    auc, loss = found["current/auc_difference"], found["current/brier_difference"]
    brier = found["current/brier"]
    if auc and loss and brier:
        yield Gain(f"AUC for {name} at {in_words(days)}", auc)
        # As a share of the current score, since a Brier score is as small as its outcome is rare.
        scale = -1 / max(brier["value"], 1e-12)
        share = Estimate(
            value=loss["value"] * scale, low=loss["high"] * scale, high=loss["low"] * scale
        )
        yield Gain(f"relative Brier score for {name} at {in_words(days)}", share)


def compare_models(
    landmarks: Landmarks,
    new: Floats,
    current: Floats,
    outcomes: Sequence[str],
    horizons_days: Sequence[float],
    margin: float,
    outcome_horizons: Sequence[Sequence[float]] = (),
) -> tuple[Result, list[Gain]]:
    """Risks are (landmarks, outcomes, horizons). With the result come the gains that decided it.

    Each outcome is judged at its longest horizon that has enough events and controls.
    """
    by_outcome = []
    for n, name in enumerate(outcomes):
        at_each = (
            list(_gains(landmarks, new[:, n, h], current[:, n, h], n, days, name))
            for h, days in reversed(list(enumerate(horizons_days)))
            if not outcome_horizons or days in outcome_horizons[n]
        )
        by_outcome.append(next((found for found in at_each if found), []))
    gains = [gain for found in by_outcome for gain in found]
    if worse := [gain for gain in gains if gain.estimate["value"] < -margin]:
        clear = [gain for gain in worse if gain.estimate["high"] < 0]
        return ("clearly worse", clear) if clear else ("worse", worse)
    unsure = [gain for gain in gains if gain.estimate["low"] < -INTERVAL_MARGINS * margin]
    return "cannot tell" if unsure or not all(by_outcome) else "not worse", unsure or gains


def separate_losses(new: Mapping[str, Any], current: Mapping[str, Any], margin: float) -> list[str]:
    """From two models' own metrics, by outcome: the AUCs whose intervals lie a margin apart."""
    losses = []
    for (name, ours), theirs in zip(new.items(), current.values(), strict=True):
        for days, figures in ours.get("horizons", {}).items():
            auc, before = figures["auc"], theirs.get("horizons", {}).get(days, {}).get("auc")
            if auc and before and auc["high"] < before["low"] - margin:
                values = f"{auc['value']:.3f} against {before['value']:.3f}"
                losses.append(f"AUC for {name} at {in_words(parse_days(days))} {values}")
    return losses


@dataclass(frozen=True)
class Learnt:
    """What a model was fitted to. Its output folder can tell, and its zip cannot."""

    subject_ids: pa.Array  # those with a landmark in `train` or `tuning`
    cut: datetime | None  # with a split by date, nothing from then on was learnt

    @classmethod
    def in_run(cls, out: Folder, trainer: Record) -> "Learnt":
        files = [entry.path("labels.parquet") for entry in trainer.entries(out, "labels")]
        subject_ids, splits = read_labels(files, ["subject_id", "split"]).columns
        used = subject_ids.filter(pc.not_equal(splits.cast(pa.string()), "held_out"))
        return cls(pc.unique(used.cast(pa.string())), history.config_of(trainer).splits.cut)

    def includes(self, subject_ids: pa.Array, times: pa.Array) -> NDArray[np.bool_]:
        """Any landmark of such a subject counts, since its label may have been another's."""
        seen = pc.is_in(subject_ids.cast(pa.string()), value_set=self.subject_ids)
        if self.cut:
            seen = pc.and_(seen, pc.less(times, pa.scalar(self.cut, times.type)))
        return np.asarray(seen.to_numpy(zero_copy_only=False), bool)


@dataclass(frozen=True)
class CompareFacts:
    result: Result
    landmarks: int
    gains: list[str]
    by_stored_risks: bool


def reads_alike(out: Folder, new: Record, current: Record) -> bool:
    """Whether the new run's records are those that the current model would read from its tables.

    Any key of a mapping can change them, but for those that only give labels and splits.
    Records that an older release prepared cannot be tokenised again.
    """
    from ehrpipe.tables.ingest import ingest

    def reading(record: Record) -> tuple[dict[str, Any], dict[str, str | None]]:
        mapping = to_tree(history.config_of(record).source)
        for block in mapping["events"].values():
            del block["ancestors"]  # they change no record, and each vocabulary has its own
        walks = {entry.label: entry.files.get(CROSSWALK) for entry in record.entries(out, "read")}
        walks = {label: digest for label, digest in walks.items() if digest}
        return mapping | {"follow_up_ends": None, "splits": None}, walks

    versions = {entry.inputs.get("stage version") for entry in new.entries(out, "ingest")}
    is_recent = versions == {digest_of(ingest.version)}
    return is_recent and reading(new) == reading(history.trainer_of(out, current))


@stage(version=4)
def compare(
    folder: Path,
    data: TrainingData,
    new_risks: Entry[Any],
    current_risks: Entry[Any],
    learnt: Digested[Learnt],
    margin: float,
    current_data: TrainingData | None = None,
) -> CompareFacts:
    """With `current_data`, the current model's risks are for that delivery's landmarks.

    No risk sees its future, so those of a landmark that both deliveries have can be paired.
    """
    prepared, scored = data.prepared, current_data or data
    ours, theirs = read_landmarks(prepared), read_landmarks(scored.prepared)
    named = read_labels(prepared.labels, ["subject_id", "prediction_time"])
    places = pc.index_in(landmark_keys(prepared), value_set=landmark_keys(scored.prepared))
    twin = places.fill_null(-1).to_numpy()
    unseen = ~learnt.value.includes(*named.columns)
    rows = np.flatnonzero(ours.in_split("held_out") & unseen & (twin >= 0))
    at_risk_alike = (ours.event[rows] == NOT_AT_RISK) == (theirs.event[twin[rows]] == NOT_AT_RISK)
    rows = rows[at_risk_alike.all(axis=1)]
    new = predicted_risks(new_risks, prepared, ours)[rows]
    current = predicted_risks(current_risks, scored.prepared, theirs)[twin[rows]]
    task = prepared.outcomes, prepared.horizons_days
    result, gains = compare_models(
        ours[rows], new, current, *task, margin, prepared.outcome_horizons
    )
    return CompareFacts(result, len(rows), list(map(str, gains)), current_data is not None)
