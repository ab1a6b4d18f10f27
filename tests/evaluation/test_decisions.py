"""The figures behind a decision, against plain Python that shares no code with them."""

import math

import numpy as np
import pytest
from scipy import stats

from ehrpipe.evaluation import attributes, decisions
from ehrpipe.evaluation.attributes import Attribute, against_score, by_attribute, read_score
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.decisions import observed_curve, risk_groups
from ehrpipe.evaluation.importance import Inputs, importance
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.facts import Term
from tests.evaluation.cohorts import draw_landmarks, landmarks_of

HORIZON = 300


@pytest.fixture(scope="module")
def cohort():
    """With censoring, a competing event, and ties in both time and risk."""
    landmarks, risks = draw_landmarks(300)
    landmarks = landmarks_of(
        np.ceil(landmarks.duration_days[:, 0] / 10) * 10, landmarks.event[:, 0], landmarks.subject
    )
    return landmarks, landmarks.outcomes(0, HORIZON), risks[:, 0, 0].round(2)


def histories(known):
    return list(zip(known.duration_days.tolist(), known.event.tolist(), strict=True))


def aalen_johansen(known, day):
    rows, risk, free = histories(known), 0, 1
    for time in sorted({time for time, _ in rows if time <= day}):
        at_risk = sum(other >= time for other, _ in rows)
        risk += free * rows.count((time, 1)) / at_risk
        free *= 1 - (rows.count((time, 1)) + rows.count((time, 2))) / at_risk
    return risk


def weighted(known):
    """(is a case, weight) for each landmark. Events come before censoring at a tie."""
    rows = histories(known)

    def uncensored_before(day):
        return math.prod(
            1 - rows.count((time, 0)) / sum((t, e == 0) >= (time, True) for t, e in rows)
            for time in {time for time, event in rows if event == 0 and time < day}
        )

    return [
        (
            event == 1 and time <= HORIZON,
            0 if event == 0 and time < HORIZON else 1 / uncensored_before(min(time, HORIZON)),
        )
        for time, event in rows
    ]


def pairwise_auc(score, known):
    rows = list(zip(score.tolist(), weighted(known), strict=True))
    pairs = [
        (ours * theirs, (high > low) + (high == low) / 2)
        for high, (case, ours) in rows
        for low, (other, theirs) in rows
        if case and not other
    ]
    return sum(weight * won for weight, won in pairs) / sum(weight for weight, _ in pairs)


def attribute(cells):
    values = sorted({cell for cell in cells if cell is not None})
    return Attribute("a", values, np.array([-1 if c is None else values.index(c) for c in cells]))


def test_each_threshold_agrees_with_a_weighted_table_of_alerts_and_outcomes(cohort):
    landmarks, known, risk = cohort
    cuts, rows = [0.1, float(np.sort(risk)[200]), 0.5], weighted(known)
    for cut, found in zip(
        cuts, decisions.at_thresholds(risk, Sample(known, landmarks.subject), cuts), strict=True
    ):
        table = dict.fromkeys([(a, b) for a in (True, False) for b in (True, False)], 0)
        for value, (is_case, weight) in zip(risk.tolist(), rows, strict=True):
            table[value >= cut, is_case] += weight
        true, false, missed, spared = table.values()
        odds, incidence = cut / (1 - cut), aalen_johansen(known, HORIZON)
        expected = {
            "alerted": sum(risk >= cut) / len(risk),
            "sensitivity": true / (true + missed),
            "specificity": spared / (spared + false),
            "ppv": true / (true + false),
            "net_benefit": (true - odds * false) / len(risk),
            "net_benefit_of_all": incidence - odds * (1 - incidence),
        }
        assert {key: found[key]["value"] for key in expected} == pytest.approx(expected, abs=1e-9)
        assert all(found[key]["low"] < expected[key] < found[key]["high"] for key in expected)


def test_under_censoring_and_a_competing_event_the_true_predictive_value_is_recovered():
    landmarks, risks = draw_landmarks(8000, seed=1)
    risk, known = risks[:, 0, 0], landmarks.outcomes(0, 365)
    (found,) = decisions.at_thresholds(risk, Sample(known, landmarks.subject), [0.3])
    truth = risk[risk >= 0.3].mean()
    assert found["ppv"]["low"] < truth < found["ppv"]["high"]
    assert found["events"] / found["alerts"] < found["ppv"]["low"]  # the plain count is too low


def test_without_censoring_intervals_are_about_as_wide_as_binomial_ones():
    rng = np.random.default_rng(0)
    risk = rng.random(1000)
    known = Outcomes(np.full(1000, 5.0), (rng.random(1000) < risk).astype(int), 5)
    (found,) = decisions.at_thresholds(risk, Sample(known, np.arange(1000)), [0.5])
    (observed,) = observed_curve(Sample(known, np.arange(1000)), np.array([5.0]))
    for share, n in ((found["ppv"], found["alerts"]), (observed, 1000)):
        width = 2 * 1.96 * math.sqrt(share["value"] * (1 - share["value"]) / n)
        assert share["high"] - share["low"] == pytest.approx(width, rel=0.2)


def test_a_share_of_none_or_all_is_not_claimed_to_be_certain(cohort):
    landmarks, known, risk = cohort
    everyone, nobody = decisions.at_thresholds(risk, Sample(known, landmarks.subject), [1e-4, 0.99])
    cases = len(set(landmarks.subject[known.is_case]))
    assert everyone["sensitivity"]["low"] == pytest.approx(0.025 ** (1 / cases))
    assert nobody["sensitivity"]["high"] == pytest.approx(1 - 0.025 ** (1 / cases))
    assert nobody["alerts"] == 0 and nobody["ppv"] is None


@pytest.mark.parametrize("scale", [1, 0.001])
def test_default_thresholds_part_the_landmarks_however_rare_the_outcome(cohort, scale):
    risk = cohort[2] * scale
    chosen = decisions.default_thresholds(risk)
    assert len(chosen) >= 3 and all(0 < (risk >= cut).mean() < 0.7 for cut in chosen)
    assert (risk > decisions.curve_thresholds(risk)[-1]).mean() < 0.1


@pytest.mark.parametrize("risk", [0.0, 1.0])
def test_thresholds_stay_between_0_and_1(risk):
    risks = np.full(50, risk)
    chosen = [*decisions.default_thresholds(risks), *decisions.curve_thresholds(risks)]
    assert all(0 < cut < 1 for cut in chosen)


def test_each_risk_group_has_its_own_aalen_johansen_curve(cohort):
    landmarks, known, risk = cohort
    found, start = risk_groups(risk, Sample(known, landmarks.subject)), 0
    assert len(found["groups"]) == 4
    for group in found["groups"]:
        rows = np.argsort(risk)[start : start + group["landmarks"]]
        start += group["landmarks"]
        expected = [aalen_johansen(known[rows], day) for day in found["days"][::6]]
        assert [point["value"] for point in group["observed"][::6]] == pytest.approx(expected)
        assert group["at_risk"][30] == sum(known.duration_days[rows] >= HORIZON / 2)
    assert start == len(risk)


def test_where_all_follow_up_ends_early_the_curves_end_too_and_miss_no_outcome():
    known = Outcomes(np.arange(1.0, 41), np.tile([2, 1], 20), 365)
    found = risk_groups(np.arange(40) / 40, Sample(known, np.arange(40)))
    assert found["days"][-1] == 60
    assert [group["observed"][-1]["value"] for group in found["groups"]] == [0.5, 0.5]


def test_a_subgroup_is_scored_on_its_own_landmarks_and_none_is_lost(cohort):
    landmarks, known, risk = cohort
    cells = ["B"] * 140 + ["A"] * 140 + [None] * 18 + ["one subject's"] * 2
    groups = by_attribute(attribute(cells), risk, Sample(known, landmarks.subject))
    sizes = {group["name"]: group["landmarks"] for group in groups}
    assert sizes == {"A": 140, "B": 140, "(other values)": 2, "(not recorded)": 18}
    first = np.arange(140)
    assert groups[1]["auc"]["value"] == pytest.approx(pairwise_auc(risk[first], known[first]))


def test_only_the_commonest_values_of_an_attribute_are_named(cohort, monkeypatch):
    monkeypatch.setattr(attributes, "MOST_VALUES", 1)
    landmarks, known, risk = cohort
    cells = ["z"] * 200 + ["a", "b"] * 50
    groups = by_attribute(attribute(cells), risk, Sample(known, landmarks.subject))
    assert [group["name"] for group in groups] == ["z", "(other values)"]


@pytest.mark.parametrize(("scale", "is_probability"), [(1, True), (70, False)])
def test_an_existing_score_is_compared_on_the_landmarks_that_have_it(cohort, scale, is_probability):
    landmarks, known, risk = cohort
    score = ((risk + np.random.default_rng(0).random(len(risk)) * 30) / 31 * scale).round(2)
    cells, rows = [None] * 40 + ["pending"] * 2 + list(map(str, score[42:])), np.arange(42, 300)
    found = against_score(attribute(cells), risk, Sample(known, landmarks.subject))
    ours, theirs = (pairwise_auc(each[rows], known[rows]) for each in (risk, score))
    assert (found["landmarks"], found["missing"], found["unreadable"]) == (258, 40, 2)
    assert found["auc"]["value"] == pytest.approx(theirs)
    assert found["auc_difference"]["value"] == pytest.approx(ours - theirs)
    assert found["verdict"] == "better"
    errors = zip(score[rows], weighted(known[rows]), strict=True)
    brier = sum(weight * (is_case - value) ** 2 for value, (is_case, weight) in errors) / 258
    assert (found["brier"] and found["brier"]["value"]) == (
        pytest.approx(brier) if is_probability else None
    )


def test_the_interval_is_paired_so_a_score_with_the_same_ranking_differs_by_nothing(cohort):
    landmarks, known, risk = cohort
    found = against_score(
        attribute(list(map(str, risk * 50))), risk, Sample(known, landmarks.subject)
    )
    assert found["auc_difference"] == {"value": 0, "low": 0, "high": 0}


def test_a_score_that_is_upside_down_or_absent_is_not_said_to_be_beaten(cohort):
    landmarks, known, risk = cohort
    for cells, words in ((list(map(str, -risk)), "negate it"), ([None] * 300, "No landmark")):
        found = against_score(attribute(cells), risk, Sample(known, landmarks.subject))
        assert found["verdict"] is None and words in found["note"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["0,35", "1,250"], [0.35, 1.25]),
        (["1,250", "7"], [math.nan, 7]),
        (["35%", " 1e-2", "inf", ">50", None], [0.35, 0.01, math.nan, math.nan, math.nan]),
    ],
)
def test_a_score_is_read_as_it_was_typed_and_never_guessed(cells, numbers):
    assert read_score(attribute(cells)).tolist() == pytest.approx(numbers, nan_ok=True)


def test_the_terms_that_made_the_risks_are_found_with_their_sizes(cohort):
    landmarks, known, _ = cohort
    rng = np.random.default_rng(0)
    age, value, noise = rng.normal(size=(3, 300))
    strong, idle = rng.random((2, 300)) < 0.4
    value[:60], rare = np.nan, np.arange(300) < 10  # five subjects
    columns = {"idle": idle, "of old age": age > 0, "value": value, "rare": rare, "strong": strong}
    terms = [
        Term(code=name, description=None, kind="value" if name == "value" else "presence")
        for name in columns
    ]
    log_odds = age + 2 * strong - 0.5 * np.nan_to_num(value) + 0.2 * rare + noise / 10 - 2
    inputs = Inputs(terms, np.column_stack(list(columns.values())), age[:, None])
    found = importance(inputs, 1 / (1 + np.exp(-log_odds)), Sample(known, landmarks.subject))
    assert [term["code"] for term in found["terms"]] == ["strong", "value"]

    design = np.column_stack([strong, np.nan_to_num(value), age, np.ones(300)])
    bread = np.linalg.inv(design.T @ design)
    slopes = bread @ design.T @ log_odds
    residuals = log_odds - design @ slopes
    by_subject = (design * residuals[:, None]).reshape(150, 2, 4).sum(axis=1)
    errors = np.sqrt(np.diag(bread @ by_subject.T @ by_subject @ bread))
    squares = (by_subject @ bread) ** 2
    errors *= stats.t.ppf(0.975, squares.sum(axis=0) ** 2 / (squares**2).sum(axis=0))
    for term, slope, error in zip(found["terms"], slopes, errors, strict=False):
        ends = [math.log(term["odds_ratio"][end]) for end in ("low", "value", "high")]
        assert ends == pytest.approx(slope + error * np.array([-1, 0, 1]), abs=1e-5)
    assert found["explained"] == pytest.approx(1 - residuals.var() / log_odds.var())
    low = found["terms"][1]["without"]["observed"]["value"]
    assert low == pytest.approx(aalen_johansen(known[value <= np.nanmedian(value)], HORIZON))


def test_a_value_counts_even_where_all_lie_above_the_median_of_training(cohort):
    landmarks, known, _ = cohort
    nodes = np.repeat([0.5, 1, 2], 100)
    inputs = Inputs(
        [Term(code="nodes", description=None, kind="value")], nodes[:, None], np.zeros((300, 1))
    )
    (term,) = importance(inputs, nodes / 4, Sample(known, landmarks.subject))["terms"]
    assert (term["with"]["landmarks"], term["without"]["landmarks"]) == (100, 200)


@pytest.mark.parametrize("codes", [0, 1])
def test_equal_risks_have_no_term(cohort, codes):
    landmarks, known, _ = cohort
    values = np.tile(np.arange(300)[:, None] % 2.0, codes)
    inputs = Inputs(
        [Term(code="x", description=None, kind="presence")] * codes, values, np.zeros((300, 1))
    )
    assert importance(inputs, np.full(300, 0.2), Sample(known, landmarks.subject))["terms"] == []
