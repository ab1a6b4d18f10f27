"""The metrics against scikit-survival for one cause, and against plain loops for two."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from ehrpipe.evaluation.calibration_fit import calibration_groups, logit
from ehrpipe.evaluation.censoring import Outcomes, cumulative_incidence
from ehrpipe.evaluation.metrics import estimate_metrics
from ehrpipe.evaluation.ranking import auc


def metrics(risk, days, event, horizon):
    outcomes = Outcomes(np.array(days, float), np.array(event), horizon)
    found = estimate_metrics(np.array(risk, float), outcomes, np.arange(len(risk)))
    return {name: own and own["value"] for name, own in found.items()}


def recorded_sample(ties):
    index = np.arange(1, 201)
    risk = (index * 37 % 101 + 1) / 103
    onset = (index * 53 % 97 + 1) / 97 * 30 * (1.3 - risk)
    censoring = (index * 29 % 89 + 1) / 89 * 45
    if ties:
        risk = np.ceil(risk * 8) / 9
        onset, censoring = np.ceil(onset / 2) * 2, np.ceil(censoring / 2) * 2
    return risk, np.minimum(onset, censoring), (onset <= censoring).astype(int)


def tied_sample(seed, size=80):
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 25, size).astype(float)
    return rng.integers(1, 12, size) / 12, days, rng.integers(0, 3, size)


# From scikit-survival 0.28.0: concordance_index_ipcw, cumulative_dynamic_auc and brier_score at 16.
# Its weights count censoring at an event's own time as earlier than the event. For the tied sample
# it was therefore given each censored time half a day later, which states our rule in its terms.
@pytest.mark.parametrize(
    ("ties", "expected"),
    [
        (False, (0.6439749509113919, 0.7600661833931163, 0.23190105785731854)),
        (True, (0.6528842284228227, 0.7599559854514822, 0.2257580616645341)),
    ],
)
def test_one_cause_agrees_with_scikit_survival(ties, expected):
    found = metrics(*recorded_sample(ties), horizon=16)
    assert (found["concordance"], found["auc"], found["brier"]) == pytest.approx(
        expected, abs=1e-10
    )


# From its cumulative_incidence_competing_risks, on the tied sample as it is.
@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (1, (0.12141176470588236, 0.37047518328008305, 0.5074608897012215)),
        (2, (0.05552941176470588, 0.15908456707737667, 0.2416617626141031)),
    ],
)
def test_aalen_johansen_agrees_with_scikit_survival(cause, expected):
    _, days, event = recorded_sample(ties=True)
    event = event * (1 + (np.arange(200) % 3 == 0))
    assert cumulative_incidence(days, event, [4, 10, 16], cause) == pytest.approx(expected)


def by_loops(risk, days, event, horizon):
    rows = range(len(risk))

    def uncensored_before(time):
        chance = 1.0
        for at in {days[i] for i in rows if event[i] == 0 and days[i] < time}:
            censored = sum(days[i] == at and event[i] == 0 for i in rows)
            chance *= 1 - censored / (censored + sum(days[i] > at for i in rows))
        return chance

    def wins(i, j):
        return (risk[i] > risk[j]) + (risk[i] == risk[j]) / 2

    def mean(pairs):
        return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)

    known = [i for i in rows if event[i] != 0 or days[i] >= horizon]
    weight = {i: 1 / uncensored_before(min(days[i], horizon)) for i in known}
    cases = [i for i in rows if event[i] == 1 and days[i] <= horizon]
    ordered = []
    for i in cases:
        for j in rows:
            if days[j] > days[i] or (days[j] == days[i] and event[j] == 0):
                ordered.append((wins(i, j), weight[i] ** 2))
            elif event[j] == 2:
                ordered.append((wins(i, j), weight[i] * weight[j]))
    controls = [j for j in known if j not in cases]
    observed = cumulative_incidence(days, event, horizon)
    brier = sum(weight[i] * ((i in cases) - risk[i]) ** 2 for i in known) / len(risk)
    return {
        "concordance": mean(ordered),
        "auc": mean([(wins(i, j), weight[i] * weight[j]) for i in cases for j in controls]),
        "brier": brier,
        "brier_skill": 1
        - brier / mean([(((i in cases) - observed) ** 2, weight[i]) for i in known]),
        "observed_expected": observed / np.mean(risk),
    }


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("horizon", [3, 18])
def test_competing_events_and_ties_agree_with_plain_loops(seed, horizon):
    expected = by_loops(*tied_sample(seed), horizon)
    found = metrics(*tied_sample(seed), horizon)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-10)


def test_censoring_at_the_horizon_is_a_control_and_an_outcome_there_is_a_case():
    found = metrics([0.5, 0.2, 0.8], days=[365, 365, 365], event=[1, 0, 0], horizon=365)
    assert found["auc"] == found["concordance"] == 0.5
    assert found["observed_expected"] == pytest.approx((1 / 3) / 0.5)


def test_censoring_at_day_zero_hands_its_weight_to_the_rest():
    outcomes = Outcomes(np.array([0.0, 0, 10, 30]), np.array([0, 1, 1, 0]), 30)
    assert outcomes.weights.tolist() == [0, 1, 1.5, 1.5]


def test_a_competing_event_is_a_control_and_not_censoring():
    found = metrics([0.5, 0.9, 0.1], days=[20, 10, 30], event=[1, 2, 0], horizon=30)
    assert found["auc"] == found["concordance"] == 0.5


def test_two_cases_at_the_same_time_are_not_compared():
    assert metrics([0.9, 0.8, 0.1], [5, 5, 30], [1, 1, 0], horizon=30)["concordance"] == 1


def test_plain_auc_counts_ties_half_and_needs_both_classes():
    assert auc([1, 2, 2, 3], [False, True, False, True]) == 3.5 / 4
    assert np.isnan(auc([1, 2], [True, True]))
    assert np.isnan(auc([], []))


def test_the_incidence_of_no_rows_is_zero():
    assert cumulative_incidence([], [], [0, 30]).tolist() == [0, 0]


def test_the_calibration_slope_is_that_of_a_weighted_logistic_regression():
    rng = np.random.default_rng(0)
    risk = np.append(expit(rng.normal(-2, 1.5, 500)), [0.0, 1.0])  # two lie far out
    event = 1 * (rng.random(502) < expit(0.5 * logit(risk)))
    known = Outcomes(rng.uniform(0, 30 + 30 * (1 - event)), event, 30)
    model = LogisticRegression(C=np.inf, tol=1e-12).fit(logit(risk)[:, None], event, known.weights)
    found = metrics(risk, known.duration_days, event, 30)
    assert found["calibration_slope"] == pytest.approx(model.coef_[0, 0], abs=1e-5)


@pytest.mark.parametrize("risk", [[0.5] * 4, [0.1, 0.2, 0.7, 0.8], [0.8, 0.7, 0.2, 0.1]])
def test_equal_or_perfectly_parted_risks_have_no_calibration_slope(risk):
    assert metrics(risk, [30] * 4, [0, 0, 1, 1], 30)["calibration_slope"] is None


def test_equal_risks_share_a_calibration_group():
    outcomes = Outcomes(np.full(400, 30.0), np.tile([1, 0, 0, 0], 100), 30)
    assert calibration_groups(np.repeat([0.25, 0.5], [300, 100]), outcomes) == [
        {"predicted": 0.25, "observed": 0.25, "landmarks": 300},
        {"predicted": 0.5, "observed": 0.25, "landmarks": 100},
    ]
