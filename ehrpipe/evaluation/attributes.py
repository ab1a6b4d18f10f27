"""Results by the user's own columns: subgroups, and a paired comparison with an existing score."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ehrpipe.evaluation.calibration_fit import calibration_groups
from ehrpipe.evaluation.censoring import Flags, Floats, Integers
from ehrpipe.evaluation.decisions import at_thresholds, curve_thresholds
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import brier_score, score_group, score_risks, shortfall, verdict_of
from ehrpipe.evaluation.ranking import weighted_auc
from ehrpipe.facts import AsRisk, ComparedScore, Estimate, Subgroup

MOST_VALUES = 30
OTHER_VALUES, NOT_RECORDED = "(other values)", "(not recorded)"

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_USUAL_PLACEHOLDER = re.compile(r"-1|-?(9+|9+[678]|7{2,}|8{2,})(\.9+)?")


@dataclass(frozen=True, eq=False)
class Attribute:
    name: str
    values: Sequence[str]  # each once
    index: Integers  # by landmark, into `values`; -1 where it has none
    is_computed: bool = False  # by ehrpipe, so that -1 is a score and no placeholder

    def __getitem__(self, rows: Flags) -> "Attribute":
        return replace(self, index=self.index[rows])


def _subgroups(attribute: Attribute, sample: Sample) -> Iterator[tuple[str, Flags]]:
    """The commonest values, by name. One that a single subject has could be an identifier."""
    index = attribute.index
    pairs = np.unique((index * sample.subjects + sample.subject)[index >= 0])
    subjects = np.bincount(pairs // max(sample.subjects, 1), minlength=len(attribute.values))
    shared: list[int] = np.flatnonzero(subjects > 1).tolist()
    common = sorted(shared, key=lambda n: (-subjects[n], attribute.values[n]))
    named = sorted(common[:MOST_VALUES], key=lambda number: attribute.values[number])
    for number in named:
        yield attribute.values[number], index == number
    yield OTHER_VALUES, (index >= 0) & ~np.isin(index, named)
    yield NOT_RECORDED, index < 0


def by_attribute(attribute: Attribute, risk: Floats, sample: Sample) -> list[Subgroup]:
    return [
        {**score_group(name, rows, risk, sample), "subjects": sample.count(rows)}
        for name, rows in _subgroups(attribute, sample)
        if rows.any()
    ]


def read_score(attribute: Attribute) -> Floats:
    """By landmark; NaN where there is no number. `1,250` is one only if others settle its comma."""
    texts = [text.strip() for text in attribute.values]
    decimal_comma = any("," in text and not _THOUSANDS.fullmatch(text) for text in texts)

    def number(text: str) -> float:
        digits = (text.replace(",", ".") if decimal_comma else text).removesuffix("%")
        try:
            value = float(digits) / (100 if text.endswith("%") else 1)
        except ValueError:
            return math.nan
        return value if math.isfinite(value) else math.nan

    return np.array([*map(number, texts), math.nan])[attribute.index]


def find_placeholders(score: Floats) -> list[float]:
    """Numbers such as -1 and 999 that stand for "no score", and so lie off the others' scale."""
    values = np.unique(score[~np.isnan(score)])
    is_usual = np.array([bool(_USUAL_PLACEHOLDER.fullmatch(f"{v:.15g}")) for v in values], bool)
    is_suspect = is_usual | ((values < 0) & (values % 1 == 0))
    scale = values[~is_suspect]
    if len(scale) < 2:
        return []
    is_far = np.maximum(scale[0] - values, values - scale[-1]) > scale[-1] - scale[0]
    never_negative = is_usual[values < 0].all()
    found = values[is_suspect & (is_far | ((values < 0) & never_negative))]
    return found.tolist() if len(found) < len(scale) else []


def _as_risk(score: Floats, risk: Floats, sample: Sample) -> AsRisk:
    scored, cuts = score_risks(score, sample.known, sample.subject, {})[0], curve_thresholds(risk)
    return {
        "observed_expected": scored["observed_expected"],
        "calibration_slope": scored["calibration_slope"],
        "calibration": calibration_groups(score, sample.known),
        "decision_curve": at_thresholds(score, sample, cuts),
        "model_decision_curve": at_thresholds(risk, sample, cuts),
    }


def against_score(attribute: Attribute, risk: Floats, sample: Sample) -> ComparedScore:
    """The model and the score, both on the landmarks that have the score."""
    score = read_score(attribute)
    placeholders = [] if attribute.is_computed else find_placeholders(score)
    is_missing = (attribute.index < 0) | np.isin(score, placeholders)
    rows = ~np.isnan(score) & ~is_missing
    score, risk, sample = score[rows], risk[rows], sample[rows]
    is_probability = len(np.unique(score)) > 2 and bool(((score >= 0) & (score <= 1)).all())

    known, found = sample.known, dict[str, Estimate | None]()
    note = shortfall(known, sample.subject) if rows.any() else "No landmark has a number for it."
    measures = {"auc": weighted_auc} | ({"brier": brier_score} if is_probability else {})
    for name, measure in () if note else measures.items():
        ours, theirs = measure(risk, sample), measure(score, sample)
        found[f"model_{name}"], found[name] = ours.as_chance(), theirs.as_chance()
        found[f"{name}_difference"] = (ours - theirs).as_gain()
    # Beating a score that was read upside down would mean nothing.
    if (auc := found.get("auc")) and auc["high"] < 0.5:
        note = (
            "Its higher values go with fewer outcomes. If low values are meant to be the bad "
            "ones, negate it in a `query`."
        )
    as_risk = _as_risk(score, risk, sample) if is_probability and found else AsRisk()
    return {
        **as_risk,
        "name": attribute.name,
        "landmarks": len(score),
        "events": int(known.is_case.sum()),
        **known.in_stays(),
        "missing": int(is_missing.sum()),
        "placeholders": [f"{value:.15g}" for value in placeholders],
        "unreadable": int((~rows & ~is_missing).sum()),
        "note": note,
        "model_auc": found.get("model_auc"),
        "auc": found.get("auc"),
        "auc_difference": found.get("auc_difference"),
        "model_brier": found.get("model_brier"),
        "brier": found.get("brier"),
        "brier_difference": found.get("brier_difference"),
        "verdict": None if note else verdict_of(found["auc_difference"]),
    }
