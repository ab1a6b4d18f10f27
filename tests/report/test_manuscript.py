"""The exported figures of an alarm and of an existing risk draw the summary's own numbers."""

import io
from collections import defaultdict
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from ehrpipe.evaluation.attributes import Attribute
from ehrpipe.evaluation.horizons import Extras, measure
from ehrpipe.evaluation.importance import Inputs
from ehrpipe.report.manuscript.study_files import Study, manuscript
from ehrpipe.results.characteristics import Characteristics
from ehrpipe.tensors.labels import outcome_columns
from tests.evaluation.cohorts import draw_landmarks, on_a_ward
from tests.report.summaries import decided, trained

NAME = "old <risk> & a name that is much too long for one line of a legend"


def exported(metrics, min_count=1):
    summary = trained(metrics=metrics, min_count=min_count)
    (outcome,) = metrics["outcomes"]
    by_outcome = [{**summary.by_outcome[0], "name": outcome, "cohort": summary.cohort}]
    summary = replace(summary, task={**summary.task, "outcomes": [outcome]}, by_outcome=by_outcome)
    one = {"subject_id": "a", "age": 70, "sex": "male", "split": "train"}
    labels = pl.DataFrame(one | dict(zip(outcome_columns(0), (1.0, 1), strict=True)))
    results = pl.DataFrame(schema=["row", "code", "name", "value", "unit"])
    subjects = Characteristics(labels, results, {}, [], 5)
    return manuscript(Study(summary, subjects, defaultdict(list), {}))


def with_an_existing_risk():
    landmarks, risks = draw_landmarks(600)
    texts = [f"{risk / 2:.4f}" for risk in risks[:, 0, 0]]
    extras = Extras(
        lambda _: Inputs([], np.empty((600, 0)), landmarks.age_years[:, None]),
        scores=[Attribute(NAME, texts, np.arange(600))],
    )
    return measure(landmarks, risks, ["death"], [365], extras=extras)


def drawn(files, stem, **which):
    """The x and y of some of a figure's rows, and its text."""
    rows = pl.read_csv(io.StringIO(files[f"figures/{stem}.csv"])).filter(**which)
    text = " ".join(ElementTree.fromstring(files[f"figures/{stem}.svg"]).itertext())
    return rows.drop("series", "drawn_as").to_numpy(), text


@pytest.mark.parametrize("series", ["Model", "Time in stay"])
def test_an_alarms_figure_has_the_workload_and_catch_of_each_threshold(series):
    rows = on_a_ward()["horizons"]["6h"]["alarms"]["thresholds"]
    rows = rows if series == "Model" else [row["clock"] for row in rows]
    points, text = drawn(exported(on_a_ward()), "alarms_6h", series=series, drawn_as="point")
    expected = sorted((row["alerts_per_100_days"]["value"], row["caught"]["value"]) for row in rows)
    np.testing.assert_allclose(points, expected)
    assert "Episodes caught within 6 hours" in text and series in text


def test_an_existing_risk_has_its_own_calibration_and_net_benefit():
    metrics = with_an_existing_risk()
    files, (score,) = exported(metrics), metrics["horizons"]["365"]["scores"]
    points, text = drawn(files, "calibration_365d_score_1", drawn_as="point")
    expected = [(group["predicted"], group["observed"]) for group in score["calibration"]]
    np.testing.assert_allclose(points, expected)
    assert NAME in text

    svg = ElementTree.fromstring(files["figures/decision_curve_365d_score_1.svg"])
    assert max(map(len, svg.itertext())) < 50  # a longer line would run off the page
    points, _ = drawn(files, "decision_curve_365d_score_1", series=NAME)
    own = {row["threshold"]: 100 * row["net_benefit"]["value"] for row in score["decision_curve"]}
    np.testing.assert_allclose(points[:, 1], [own[threshold] for threshold in points[:, 0]])
    assert len(points) > 10


def test_a_horizon_with_too_few_outcomes_to_show_gives_nothing_of_its_groups():
    metrics = decided().metrics
    limit = metrics["horizons"]["365"]["events"] + 1
    assert "Tiny clinic" in exported(metrics)["metrics.csv"]
    rows = pl.read_csv(io.StringIO(exported(metrics, limit)["metrics.csv"]))
    assert "site: <i>North" in rows["group"] and "site: Tiny clinic" not in rows["group"]
    assert rows["value"].is_null().all()
