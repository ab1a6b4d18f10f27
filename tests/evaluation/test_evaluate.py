import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ehrpipe.errors import DamagedOutputError
from ehrpipe.evaluation.baselines import BASELINES, BOOSTING, NO_COVARIATES, fit_baselines
from ehrpipe.evaluation.evaluate import evaluate
from ehrpipe.evaluation.landmarks import read_landmarks
from ehrpipe.evaluation.metrics import METRICS
from tests.evaluation.cohorts import Subject, Visit, draw_subjects, true_risks, write_prepared


@pytest.fixture(scope="module")
def subjects():
    return draw_subjects(4_000)


@pytest.fixture(scope="module")
def result(subjects, tmp_path_factory):
    return evaluate(write_prepared(tmp_path_factory.mktemp("all"), subjects), true_risks(subjects))


def year(folder, subjects, risks=None, **options):
    risks = true_risks(subjects) if risks is None else risks
    found = evaluate(write_prepared(folder, subjects), risks, **options)
    return json.loads(json.dumps(found, allow_nan=False))["horizons"]["365"]


def baseline_risks(folder, subjects, horizons_days=(365,)):
    prepared = write_prepared(folder, subjects, horizons_days)
    rng = np.random.default_rng(0)
    return fit_baselines(prepared, read_landmarks(prepared), horizons_days, rng)


def test_the_result_is_strict_json_in_the_documented_shape(result):
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert set(result) == {"split", "landmarks", "subjects", "horizons"}
    horizon = result["horizons"]["365"]
    assert set(horizon) == {
        "days",
        "events",
        "note",
        *METRICS,
        "calibration",
        "groups",
        "baselines",
    }
    assert set(horizon["groups"][0]) == {"name", "landmarks", "events", "note", *METRICS}
    assert " ".join(horizon["baselines"][0]) == "name note auc brier auc_difference verdict"
    for name in METRICS:
        assert horizon[name]["low"] < horizon[name]["value"] < horizon[name]["high"]


def test_only_held_out_is_scored_and_its_groups_add_up(result, subjects):
    held_out = [subject for subject in subjects if subject.split == "held_out"]
    assert result["subjects"] == len(held_out)
    assert result["landmarks"] == sum(len(subject.visits) for subject in held_out)
    sizes = {group["name"]: group["landmarks"] for group in result["horizons"]["365"]["groups"]}
    assert sizes.pop("first landmark") == len(held_out)
    assert sizes.pop("female") + sizes.pop("male") == sum(sizes.values()) == result["landmarks"]
    assert list(sizes) == ["age 18-44", "age 45-64", "age 65-79", "age 80+"]


def test_the_true_risk_comes_out_calibrated_under_censoring_and_competing_events(result):
    horizon = result["horizons"]["365"]
    assert horizon["observed_expected"]["value"] == pytest.approx(1, abs=0.08)
    assert horizon["calibration_slope"]["value"] == pytest.approx(1, abs=0.15)
    for point in horizon["calibration"]:
        assert point["observed"] == pytest.approx(point["predicted"], abs=0.1)


def test_the_true_risk_beats_baselines_without_codes_and_boosting_comes_close(result):
    none, prior_use, boosting = result["horizons"]["365"]["baselines"]
    assert none["auc"] == {"value": 0.5, "low": 0.5, "high": 0.5}
    assert none["verdict"] == prior_use["verdict"] == "better"
    assert prior_use["auc"]["low"] > 0.55
    difference = boosting["auc_difference"]
    assert abs(difference["value"]) < 0.02
    # Pairing makes the difference far more certain than either AUC.
    assert (
        difference["high"] - difference["low"]
        < (boosting["auc"]["high"] - boosting["auc"]["low"]) / 2
    )


def test_a_model_that_loses_is_said_to(tmp_path, subjects):
    constant = np.full_like(true_risks(subjects[:1_000]), 0.3)
    found = year(tmp_path, subjects[:1_000], constant)
    assert [each["verdict"] for each in found["baselines"]] == [
        "no clear difference",
        "worse",
        "worse",
    ]
    assert found["calibration_slope"] is None


def test_baselines_estimate_the_incidence_at_each_horizon(tmp_path, subjects):
    fitted = baseline_risks(tmp_path, subjects, (30, 365))
    truth = true_risks([subject for subject in subjects if subject.split == "held_out"]).mean()
    for name in BASELINES:
        assert fitted[365][name].risk.mean() == pytest.approx(truth, rel=0.08)
        assert 0.08 * truth < fitted[30][name].risk.mean() < 0.2 * truth


def test_held_out_outcomes_change_no_baseline(tmp_path, subjects):
    blanked = [
        replace(subject, visits=[Visit(visit.codes) for visit in subject.visits])
        if subject.split == "held_out"
        else subject
        for subject in subjects[:600]
    ]
    first = baseline_risks(tmp_path / "first", subjects[:600])[365]
    second = baseline_risks(tmp_path / "second", blanked)[365]
    for name in BASELINES:
        np.testing.assert_array_equal(first[name].risk, second[name].risk)


def test_a_baseline_fitted_on_a_sample_says_so(tmp_path, subjects, monkeypatch):
    monkeypatch.setattr("ehrpipe.evaluation.baselines.MOST_LANDMARKS", 500)
    boosting = year(tmp_path, subjects[:1_000])["baselines"][-1]
    assert "500 train landmarks" in boosting["note"]
    assert boosting["auc"]["value"] > 0.65


@pytest.mark.parametrize(("lost", "note"), [("tuning", "Not tuned"), ("train", "Skipped")])
def test_an_empty_split_is_named_in_the_baselines_note(tmp_path, subjects, lost, note):
    boosting = year(tmp_path, [each for each in subjects[:400] if each.split != lost])["baselines"][
        -1
    ]
    assert boosting["note"].startswith(note)
    assert (boosting["verdict"] is None) == (lost == "train")


def test_without_scikit_learn_its_baselines_are_skipped(tmp_path, subjects, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.ensemble", None)
    found = {each["name"]: each for each in year(tmp_path, subjects[:400])["baselines"]}
    assert found[NO_COVARIATES]["verdict"] == "better"
    assert found[BOOSTING]["auc"] is None
    assert "scikit-learn" in found[BOOSTING]["note"]


def test_importing_needs_only_numpy_and_pyarrow():
    script = (
        "import sys, ehrpipe.evaluation.evaluate;"
        "print({'sklearn', 'scipy', 'polars', 'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_seed_moves_intervals_and_no_value(tmp_path, subjects):
    first, again, other = (
        year(tmp_path, subjects[:300], seed=seed, baselines=False) for seed in (0, 0, 1)
    )
    assert first == again
    assert first["auc"] != other["auc"]
    assert first["auc"]["value"] == other["auc"]["value"]
    assert first["baselines"] == []


DIES = Visit([8], duration_days=20, event=1)


@pytest.mark.parametrize(
    ("cohort", "note"),
    [
        ([], "Too few events"),
        (draw_subjects(4), "Too few events"),
        ([Subject([DIES], "train")] * 30, "Too few events"),
        ([Subject([Visit([8])])] * 30, "Too few events"),
        ([Subject([DIES] * 50), *[Subject([Visit([8])])] * 30], "Too few events"),
        ([Subject([DIES]), Subject([Visit([8], duration_days=0)])] * 30, "Too few controls"),
        ([Subject([Visit([8], risk=np.nan)])], "not finite"),
    ],
    ids=["empty", "tiny", "no held-out", "no events", "one death", "no follow-up", "diverged"],
)
def test_a_note_stands_in_for_figures_that_the_data_cannot_support(tmp_path, cohort, note):
    found = year(tmp_path, cohort)
    assert note in found["note"]
    assert [found[name] for name in METRICS] == [None] * 6
    assert found["calibration"] == []
    assert [(each["name"], each["verdict"]) for each in found["baselines"]] == [
        (name, None) for name in BASELINES
    ]


def test_identical_records_and_certain_risks_are_scored(tmp_path):
    pair = [replace(DIES, risk=1.0), Visit([8], risk=0.0)]
    splits = ("train", "tuning", "held_out")
    found = year(tmp_path, [Subject([visit], split) for visit in pair for split in splits] * 12)
    assert (found["auc"]["value"], found["brier"]["value"]) == (1, 0)
    assert [each["auc"]["value"] for each in found["baselines"]] == [0.5] * 3


def test_risks_must_match_the_labels(tmp_path):
    with pytest.raises(ValueError, match="shape"):
        evaluate(write_prepared(tmp_path, draw_subjects(4)), np.zeros((1, 1)))


def test_a_damaged_label_file_is_named(tmp_path):
    prepared = write_prepared(tmp_path, draw_subjects(4))
    prepared.labels[0].write_text("not Parquet")
    with pytest.raises(DamagedOutputError, match=r"labels\.parquet"):
        evaluate(prepared, np.zeros((1, 1)))
