"""The alarm's figures against plain loops over stays that are written out in hours."""

from statistics import median

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrpipe.evaluation import alarms
from ehrpipe.evaluation.alarm_setup import clock_risks
from ehrpipe.evaluation.alarms import alerts_of, as_alarm, matching_threshold
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.horizons import measure
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.stays import DAY, find_episodes, find_stays
from tests.evaluation.cohorts import draw_landmarks, landmarks_of, on_a_ward

HOUR = DAY // 24
LONGEST_HOURS = 8
LEVELS = (0.1, 0.2, 0.3)

# The risk at each hour that has a landmark, and the hours at which the outcome occurs.
STAYS = st.tuples(
    st.dictionaries(st.integers(1, 12), st.sampled_from(LEVELS), min_size=1),
    st.sets(st.integers(2, 13), max_size=3),
)
SUBJECTS = st.lists(st.lists(STAYS, min_size=1, max_size=3), min_size=1, max_size=4)


def wait(hour, onsets):
    return min((onset - hour for onset in onsets if onset > hour), default=np.inf)


def as_arrays(subjects, every_days, horizon_hours):
    """Stays last 13 hours and follow each other at once. All is known for the longest horizon."""
    rows = [
        (who, 13 * number + hour, hour, risk, wait(hour, onsets))
        for who, stays in enumerate(subjects)
        for number, (risks, onsets) in enumerate(stays)
        for hour, risk in sorted(risks.items())
    ]
    subject, clock, hour, risk, hours = map(np.array, zip(*rows, strict=True))
    time, stay_days = 20_000 * DAY + clock * HOUR, (hour / 24).astype(np.float32).astype(float)
    stays = find_stays(subject, time, stay_days, every_days)
    days, event = hours.clip(max=LONGEST_HOURS) / 24, 1 * (hours <= LONGEST_HOURS)
    episode = find_episodes(subject, time, days, event)
    return risk, Outcomes(days, event, horizon_hours / 24, stays.stay, episode), stays, subject


def by_loops(subjects, threshold, horizon, silence, on_grid):
    stays = [stay for own in subjects for stay in own]
    alerts = right = alerted = episodes = hours = 0
    leads = []
    for risks, onsets in stays:
        rung = []
        for hour in sorted(risks):
            if risks[hour] >= threshold and (not rung or (silence and hour - rung[-1] >= silence)):
                rung.append(hour)
        alerts, alerted = alerts + len(rung), alerted + bool(rung)
        right += sum(wait(hour, onsets) <= horizon for hour in rung)
        hours += len(risks) if on_grid else max(risks)
        for onset in onsets:
            before = [hour for hour in risks if hour + wait(hour, onsets) == onset]
            episodes += any(onset - hour <= LONGEST_HOURS for hour in before)
            if early := [onset - h for h in before if h in rung and onset - h <= horizon]:
                leads.append(max(early))
    counts = [len(stays), episodes, alerts, right, alerted, len(leads)]
    return counts, {
        "alerts_per_100_days": 2400 * alerts / hours,
        "caught": len(leads) / episodes if episodes else None,
        "right": right / alerts if alerts else None,
        "lead_days": median(leads) / 24 if leads else None,
    }


@given(
    SUBJECTS,
    st.sampled_from((*LEVELS, 0.4)),
    st.integers(1, LONGEST_HOURS),
    st.none() | st.integers(1, 14),
    st.booleans(),
)
def test_the_figures_equal_plain_loops(subjects, threshold, horizon, silence, on_grid):
    risk, known, stays, subject = as_arrays(subjects, 1 / 24 if on_grid else None, horizon)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alarms, "FEWEST_SUBJECTS", 1)
        found = as_alarm(
            risk, None, Sample(known, subject), stays, [threshold], silence and silence / 24
        )
    (row,) = found["thresholds"]
    counts, figures = by_loops(subjects, threshold, horizon, silence, on_grid)
    own = (row[key] for key in ("alerts", "right_alerts", "stays_alerted", "episodes_caught"))
    assert [found["stays"], found["episodes"], *own] == counts
    assert {key: row[key] and row[key]["value"] for key in figures} == pytest.approx(figures)


@given(SUBJECTS, st.none() | st.integers(1, 14), st.integers(1, 30))
def test_no_threshold_comes_nearer_to_a_number_of_alerts_than_the_matching_one(
    subjects, silence, alerts
):
    risk, _, stays, _ = as_arrays(subjects, None, 1)
    silence = silence and silence / 24
    misses = {at: abs(len(alerts_of(risk >= at, stays, silence)) - alerts) for at in set(risk)}
    assert misses[matching_threshold(risk, stays, silence, alerts)] == min(misses.values())


def test_an_outcome_with_no_hour_is_one_episode_from_every_hour_before_it():
    # Landmarks at 6:00 and 18:00 on two days, and a code on the second. Another comes a day later.
    time = np.array([6, 18, 30, 42, 54]) * HOUR
    days = np.array([1, 1, 0.75, 0.25, 0.75]) - np.array([0, 0, 1, 1, 1]) / DAY
    found = find_episodes(np.zeros(5, int), time, days, np.ones(5, int))
    assert found.tolist() == [0, 0, 0, 0, 1]


def test_a_landmark_outside_a_stay_has_no_stay_and_no_patient_time():
    stays = find_stays(np.zeros(3, int), np.array([1, 5, 9]) * DAY, np.array([1, np.nan, 2]), None)
    assert (stays.stay.tolist(), stays.watched_days.tolist()) == ([0, -1, 1], [1, 0, 2])


def test_alerts_that_are_censored_count_neither_as_right_nor_as_false():
    # Of 60 alerts, 20 are censored at once, 10 are right, and 30 are false.
    event, days = np.repeat([0, 1, 0], [20, 10, 30]), np.repeat([0.1, 0.5, 1], [20, 10, 30])
    subject, time = np.arange(60), np.full(60, DAY)
    stays = find_stays(subject, time, np.ones(60), None)
    known = Outcomes(days, event, 1, stays.stay, find_episodes(subject, time, days, event))
    (row,) = as_alarm(np.full(60, 0.5), None, Sample(known, subject), stays, [0.5], None)[
        "thresholds"
    ]
    assert row["right"]["value"] == pytest.approx(0.25)


def test_intervals_are_by_subject_so_copies_of_a_stay_do_not_narrow_them():
    rng = np.random.default_rng(0)
    stays = [({1: rng.choice(LEVELS)}, {int(rng.integers(2, 9))}) for _ in range(100)]

    def caught(copies):
        risk, known, own, subject = as_arrays(
            [[stay] * copies for stay in stays], None, LONGEST_HOURS
        )
        return as_alarm(risk, None, Sample(known, subject), own, [0.2], None)["thresholds"][0][
            "caught"
        ]

    assert caught(3) == caught(1)
    assert caught(1)["high"] - caught(1)["low"] == pytest.approx(2 * 1.96 * 0.047, rel=0.2)


def test_an_alarm_that_never_rang_may_yet_ring():
    risk, known, stays, subject = as_arrays([[({24: 0.1}, {26})]] * 50, None, LONGEST_HOURS)
    (row,) = as_alarm(risk, None, Sample(known, subject), stays, [0.9], None)["thresholds"]
    assert row["alerts_per_100_days"] == {"value": 0, "low": 0, "high": pytest.approx(7.38, 0.01)}


def test_the_clock_learns_a_risk_that_falls_and_rises_again():
    rng = np.random.default_rng(0)
    hours = rng.integers(1, 73, 30_000)
    event = 1 * (rng.random(len(hours)) < np.where((hours < 12) | (hours > 60), 0.2, 0.02))
    known = Outcomes(np.ones(len(hours)), event, 1)
    risks = clock_risks(hours / 24, known, np.arange(len(hours)), np.array([5, 36, 68, 500]) / 24)
    assert risks == pytest.approx([0.2, 0.02, 0.2, 0.2], abs=0.04)


def test_an_alarm_that_sees_the_outcome_coming_beats_the_clock_at_the_same_workload():
    found = on_a_ward()
    horizon = found["horizons"]["6h"]
    assert list(found["horizons"]) == ["6h", "1"]
    assert horizon["episodes"] == horizon["alarms"]["episodes"] < horizon["events"] / 3
    assert found["stays"] == found["outcomes"]["sepsis"]["stays"] == 400
    assert [each["verdict"] for each in horizon["baselines"]] == ["better"]
    row = horizon["alarms"]["thresholds"][0]
    assert row["clock"]["alerts"] == row["alerts"]
    assert row["caught_difference"]["low"] > 0


def test_each_outcome_is_judged_at_its_own_horizons_alone():
    one, truth = draw_landmarks(400)
    both = landmarks_of(np.tile(one.duration_days, 2), np.tile(one.event, 2), one.subject)
    risks = truth * np.array([[1, np.nan], [np.nan, 1]])
    found = measure(both, risks, ["a", "b"], [90.5, 365], outcome_horizons=[[90.5], [365]])
    horizons = {name: own["horizons"] for name, own in found["outcomes"].items()}
    assert {name: list(own) for name, own in horizons.items()} == {"a": ["2172h"], "b": ["365"]}
    assert (horizons["a"]["2172h"]["days"], horizons["a"]["2172h"]["note"]) == (90.5, None)
