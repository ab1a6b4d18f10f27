"""What a notebook shows of one subject agrees with the run's tables, and the example runs."""

import json

import polars as pl
import pytest

import ehrpipe
from ehrpipe.errors import UsageError
from tests.deliveries import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(out):
    return ehrpipe.open_run(out)


@pytest.fixture(scope="module")
def scores(run):
    """Those of the subject with the most landmarks."""
    rows = run.predictions()
    return rows.filter(subject_id=rows["subject_id"].mode().min())


def test_a_timeline_has_the_subjects_own_events_in_order(run, scores):
    subject_id = scores["subject_id"][0]
    timeline, tokens = (
        run.subject(subject_id).timeline(),
        run.tokens().filter(subject_id=subject_id),
    )
    assert timeline["time"].is_sorted()
    assert set(timeline["visit_id", "code"].rows()) == set(tokens["visit_id", "code"].rows())


@pytest.mark.parametrize("row", [0, -1])
def test_a_survival_curve_passes_through_the_landmarks_risks(run, scores, row):
    at = scores["prediction_time"][0].date() if row == 0 else None
    curve = run.subject(scores["subject_id"][0]).survival_curve(at)
    assert curve["survival"][0] == 1 and curve["survival"].is_sorted(descending=True)
    for days in (30, 90, 365):
        expected = scores[f"risk_{days}d"][row]
        assert curve.filter(days=days)["risk"].item() == pytest.approx(expected, rel=1e-5)


def test_an_explanation_names_only_codes_that_were_known_by_then(run, scores):
    subject, first = run.subject(scores["subject_id"][0]), scores["prediction_time"][0]
    known = subject.timeline().filter(pl.col("time") <= first)["code"]
    reasons = subject.explain(at=first, top=100)
    assert len(reasons) and set(reasons["code"]) <= {*known, "[UNK]"}
    assert reasons["risk_added"].abs().is_sorted(descending=True)


def test_an_unknown_subject_or_outcome_or_too_early_a_time_is_refused(run, scores):
    with pytest.raises(UsageError, match="No subject") as refusal:
        run.subject("MRN007")
    assert "MRN007" not in str(refusal.value)
    subject = run.subject(scores["subject_id"][0])
    with pytest.raises(UsageError, match="Choose from mortality"):
        subject.explain(outcome="stroke")
    with pytest.raises(UsageError, match="no landmark by that time"):
        subject.survival_curve(at="1900-01-01")


def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads((ROOT / "examples" / "notebook.ipynb").read_text())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), "notebook.ipynb", "exec"), names)
    assert len(names["scores"]) == names["external"].summary["metrics"]["landmarks"] > 0
    assert names["chart"].to_dict()["mark"]["type"] == "line"
    assert names["local"].summary["site_rates"]["mortality"]
