import json
import subprocess
import sys

import numpy as np
import pytest

from ehrpipe.evaluation.calibration_fit import logit
from ehrpipe.evaluation.horizons import Extras, Rival, measure
from ehrpipe.evaluation.importance import Inputs
from ehrpipe.facts import Term
from ehrpipe.tensors.labels import NOT_AT_RISK
from tests.evaluation.cohorts import COMPARISONS, METRICS, draw_landmarks, landmarks_of

LANDMARKS, TRUTH = draw_landmarks(3_000)
NOISE = np.random.default_rng(1).uniform(0.85, 1.15, TRUTH.shape)


@pytest.fixture(scope="module")
def result():
    rivals = [
        Rival("linear", "members", TRUTH * NOISE),
        Rival("boosted", "members", None, "Left out."),
        Rival("constant", "baselines", np.full_like(TRUTH, 0.3)),
    ]
    return measure(LANDMARKS, TRUTH, ["stroke"], [365], rivals)


def year(landmarks, risks, *rivals):
    found = measure(landmarks, np.reshape(risks, (-1, 1, 1)), ["stroke"], [365], rivals)
    return json.loads(json.dumps(found, allow_nan=False))["horizons"]["365"]


def test_the_result_is_strict_json_in_the_documented_shape(result):
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert result.keys() == {"landmarks", "subjects", "horizons", "outcomes"}
    assert result["outcomes"]["stroke"]["horizons"] == result["horizons"]
    horizon = result["horizons"]["365"]
    lists = ("calibration", "groups", "members", "baselines")
    assert horizon.keys() == {"days", "events", "note", *METRICS, *lists}
    assert horizon["groups"][0].keys() == {"name", "landmarks", "events", "note", *METRICS}
    assert horizon["baselines"][0].keys() == {"name", "note", "verdict", *COMPARISONS}
    for name in METRICS:
        assert horizon[name]["low"] < horizon[name]["value"] < horizon[name]["high"]


def test_the_groups_add_up(result):
    assert (result["landmarks"], result["subjects"]) == (3_000, 1_500)
    sizes = {group["name"]: group["landmarks"] for group in result["horizons"]["365"]["groups"]}
    assert sizes.pop("first landmark") == 1_500
    assert sizes.pop("female") + sizes.pop("male") == sum(sizes.values()) == 3_000
    assert list(sizes) == ["age 18-44", "age 45-64", "age 65-79", "age 80+"]


def test_the_true_risk_comes_out_calibrated_under_censoring_and_competing_events(result):
    horizon = result["horizons"]["365"]
    assert horizon["observed_expected"]["value"] == pytest.approx(1, abs=0.08)
    assert horizon["calibration_slope"]["value"] == pytest.approx(1, abs=0.15)
    for point in horizon["calibration"]:
        assert point["observed"] == pytest.approx(point["predicted"], abs=0.1)


def test_the_true_risk_beats_one_risk_for_all(result):
    [constant] = result["horizons"]["365"]["baselines"]
    assert constant["auc"] == {"value": 0.5, "low": 0.5, "high": 0.5}
    assert constant["verdict"] == "better"
    assert constant["brier_difference"]["high"] < 0


def test_pairing_makes_a_difference_far_more_certain_than_either_auc(result):
    close = result["horizons"]["365"]["members"][0]
    widths = [close[name]["high"] - close[name]["low"] for name in ("auc_difference", "auc")]
    assert widths[0] < widths[1] / 3


def test_a_member_that_was_left_out_has_a_note_and_no_verdict(result):
    absent = result["horizons"]["365"]["members"][1]
    assert (absent["note"], absent["auc"], absent["verdict"]) == ("Left out.", None, None)


def test_a_model_that_loses_is_said_to():
    found = year(LANDMARKS[:600], np.full(600, 0.3), Rival("linear", "members", TRUTH[:600]))
    assert found["members"][0]["verdict"] == "worse"
    assert found["calibration_slope"] is None


def test_each_outcome_is_scored_on_the_landmarks_that_are_at_risk_of_it():
    some, at_risk = LANDMARKS[:600], np.arange(600) % 3 > 0
    both = landmarks_of(
        np.hstack([some.duration_days, some.duration_days * at_risk[:, None]]),
        np.hstack([some.event, np.where(at_risk[:, None], some.event, NOT_AT_RISK)]),
        some.subject,
    )
    found = measure(both, np.hstack([1 - TRUTH[:600], TRUTH[:600]]), ["a", "b"], [365])["outcomes"]
    assert (found["a"]["landmarks"], found["b"]["landmarks"]) == (600, 400)
    assert found["a"]["horizons"]["365"]["auc"]["high"] < 0.5
    assert found["b"]["horizons"]["365"]["auc"] == year(some[at_risk], TRUTH[:600][at_risk])["auc"]


def test_a_model_that_knows_only_the_other_folds_rate_is_no_worse_than_chance():
    fold, is_case = LANDMARKS.subject % 5, LANDMARKS.event[:, 0] == 1
    risks = np.array([is_case[fold != own].mean() for own in range(5)])[fold, None, None]
    pooled, within = (
        measure(LANDMARKS, risks, ["stroke"], [365], fold=own)["horizons"]["365"]
        for own in (None, fold)
    )
    assert pooled["auc"]["value"] < 0.49
    assert within["auc"]["value"] == within["concordance"]["value"] == 0.5


def test_outcomes_share_the_search_for_what_matters_unless_few_are_at_risk():
    at_risk = np.arange(3_000)[:, None] % 10 < [10, 8, 3]
    event = np.where(at_risk, LANDMARKS.event, NOT_AT_RISK)
    landmarks = landmarks_of(
        np.tile(LANDMARKS.duration_days, 3), event, visit_index=np.arange(3_000)
    )
    asked = []

    def inputs_of(some):
        asked.append(len(some))
        values = logit(TRUTH[some.visit_index, 0])
        return Inputs(
            [Term(code="truth", description=None, kind="value")], values, np.empty((len(some), 0))
        )

    found = measure(landmarks, np.tile(TRUTH, (3, 1)), "abc", [365], extras=Extras(inputs_of))
    searches = [own["importance"] for own in found["outcomes"].values()]
    assert asked == [3_000, 900] and [own["landmarks"] for own in searches] == [3_000, 2_400, 900]
    assert [own["explained"] for own in searches] == pytest.approx([1, 1, 1])


def test_importing_needs_only_numpy_scipy_and_pyarrow():
    script = (
        "import sys, ehrpipe.evaluation.horizons;"
        "print({'lightgbm', 'polars', 'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("landmarks", "risk", "note"),
    [
        (LANDMARKS[:0], 0.1, "Too few events"),
        (LANDMARKS[:8], 0.1, "Too few events"),
        (landmarks_of([365] * 30, [0] * 30), 0.1, "Too few events"),
        (
            landmarks_of([20] * 50 + [365] * 30, [1] * 50 + [0] * 30, [0] * 50 + [*range(1, 31)]),
            0.1,
            "Too few events",
        ),
        (landmarks_of([20, 0] * 30, [1, 0] * 30), 0.1, "Too few controls"),
        (LANDMARKS[:1], np.nan, "not finite"),
    ],
    ids=["empty", "tiny", "no events", "one death", "no follow-up", "diverged"],
)
def test_a_note_stands_in_for_figures_that_the_data_cannot_support(landmarks, risk, note):
    risks = np.full((len(landmarks), 1, 1), risk)
    found = year(landmarks, risks, Rival("linear", "members", risks))
    assert note in found["note"]
    assert [found[name] for name in METRICS] == [None] * 6
    assert found["calibration"] == []
    assert [(each["note"], each["verdict"]) for each in found["members"]] == [(found["note"], None)]


def test_certain_risks_are_scored():
    found = year(landmarks_of([20, 365] * 12, [1, 0] * 12), [1.0, 0.0] * 12)
    assert (found["auc"]["value"], found["brier"]["value"]) == (1, 0)


def test_risks_must_match_the_labels():
    with pytest.raises(ValueError, match="shape"):
        measure(LANDMARKS, TRUTH[:1], ["stroke"], [365])
