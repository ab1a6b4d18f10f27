"""Figures that once looked sound and were not."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrpipe.config.task import Landmarks, Outcome, Task
from ehrpipe.errors import DataError
from ehrpipe.evaluation.attributes import Attribute, against_score, find_placeholders
from ehrpipe.evaluation.horizons import measure
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.model.risks import contained_outcomes, raised_to_parts
from ehrpipe.model.training_set import reach_days, refuse_unreached
from ehrpipe.report.figures.curves import decision_curve
from ehrpipe.tensors.folds import person_hashes
from tests.evaluation.cohorts import draw_landmarks, landmarks_of


def test_a_harmful_model_is_drawn_as_low_as_alerting_on_all_which_it_equals():
    benefits = {
        t: dict.fromkeys(("low", "value", "high"), (0.1 - t) / (1 - t)) for t in (0.05, 0.2, 0.5)
    }
    curve = [
        {"threshold": t, "net_benefit": b, "net_benefit_of_all": b} for t, b in benefits.items()
    ]
    svg = decision_curve({"days": 30, "decision_curve": curve}).svg
    _, everyone, model = re.findall(r'<polyline points="([^"]*)"', svg)
    assert model == everyone and len({point.split(",")[1] for point in model.split()}) == 3


@pytest.mark.parametrize(
    ("values", "placeholders"),
    [
        ([-1, 0, 0.2, 0.9], [-1]),
        ([-9, -1, 3, 40, 120], [-9, -1]),
        ([-3, -2, 0.1, 0.3, 0.5, 0.9], [-3, -2]),
        ([0, 1, 9], [9]),
        ([0, 4, 9, 17, 99, 999], [99, 999]),
        ([-999, -2.5, -1, 0.5, 2], [-999]),
        ([0, 1, 4, 7, 9], []),
        ([5, 60, 99], []),
        ([-3, -2, -1, 0, 1, 2, 3], []),
        ([-15, -9, -3, -1], []),
        ([-1.7, -1, 0.4, 2.2], []),
    ],
)
def test_a_placeholder_is_a_round_number_off_the_scores_scale(values, placeholders):
    assert find_placeholders(np.array([*values, np.nan])) == placeholders


def test_a_placeholder_counts_as_no_score():
    landmarks, risks = draw_landmarks(300)
    known, risk, index = landmarks.outcomes(0, 365), risks.ravel(), np.arange(300)
    marked, empty = (
        against_score(Attribute("s", [*map(str, risk), "-1"], own), risk, Sample(known, index))
        for own in (np.where(index % 3, index, 300), np.where(index % 3, index, -1))
    )
    assert marked == empty | {"placeholders": ["-1"]} and marked["brier"]


def test_an_any_outcome_is_at_least_as_likely_as_all_that_it_contains():
    outcomes = {
        "death": Outcome(event="death"),
        "stroke": Outcome(codes=("I63",)),
        "bleed": Outcome(codes=("K92",)),
        "all": Outcome(any=("bleed", "stroke", "death"), recurrent=True),
        "either": Outcome(any=("stroke", "death")),
        "in stay": Outcome(any=("stroke", "death"), until="discharge"),
    }
    task = Task("t", outcomes=outcomes, landmarks=Landmarks(after_visit_start=("24h",)))
    risks = np.array([[0.3, 0.2, 0.1, 0.1, 0.1, 0.1], [0.1, 0.1, 0.1, 0.2, 0.4, 0.1]])
    assert raised_to_parts(risks[..., None], contained_outcomes(task))[..., 0].tolist() == [
        [0.3, 0.2, 0.1, 0.3, 0.3, 0.1],
        [0.1, 0.1, 0.1, 0.4, 0.4, 0.1],
    ]


def followed(*fates):
    """From (subjects, days, event)."""
    counts, days, events = zip(*fates, strict=True)
    return landmarks_of(np.repeat(days, counts), np.repeat(events, counts))


@pytest.mark.parametrize(
    ("fates", "reach"),
    [
        ([(100, 5, 1), (300, 57, 0)], 57),
        ([(100, 5, 1), (300, 57, 0), (2, 365, 0)], 57),  # a few mistyped dates
        ([(100, 5, 1), (300, 57, 0), (1, 200, 1)], 57),  # the last one dies
        ([(100, 5, 1), (300, 57, 0), (10, 365, 0)], 365),
        ([(1, 5, 1), (2, 20, 0), (1, 365, 0)], 365),  # a tiny cohort
        ([(20, 5, 1), (10, 3, 0), (200, 9, 2), (1, 40, 0)], np.inf),  # nearly all left alive
    ],
)
def test_training_reaches_as_far_as_enough_subjects_were_followed(fates, reach):
    assert reach_days(followed(*fates), 0) == reach


def test_a_horizon_that_only_held_out_reaches_is_refused_with_the_longest_allowed():
    landmarks = followed((30, 57.5, 0), (30, 365, 0))
    landmarks.split[30:] = 2
    refuse_unreached(landmarks, ["death"], [[57]])
    with pytest.raises(DataError, match="allows is 57 days"):
        refuse_unreached(landmarks, ["death"], [[365]])


@pytest.mark.parametrize(("groups", "people"), [(30, 30), (3, 60)])
def test_small_groups_are_patients_and_large_ones_are_sites(tmp_path, groups, people):
    files = [tmp_path / "0", tmp_path / "1"]
    for path in files:
        pq.write_table(pa.table({"split_group": [str(n % groups) for n in range(30)]}), path)
    assert len(set(person_hashes(files, np.arange(60)))) == people


def test_a_patients_repeated_stays_do_not_narrow_an_interval():
    landmarks, risks = draw_landmarks(200)
    rows = np.arange(200).repeat(4)
    stays = replace(landmarks[rows], subject=np.arange(800))
    once, often = (
        measure(own, risk, ["death"], [365])["horizons"]["365"]["auc"]
        for own, risk in ((landmarks, risks), (stays, risks[rows]))
    )
    assert often == pytest.approx(once)
