import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

import ehrpipe
from ehrpipe.errors import UsageError
from ehrpipe.evaluation.attributes import Attribute
from ehrpipe.evaluation.horizons import Extras, measure
from ehrpipe.evaluation.importance import Inputs
from ehrpipe.report.figures import curves
from ehrpipe.report.small_counts import without_small_counts
from tests.deliveries import deliver, edit_table, run
from tests.evaluation.cohorts import draw_landmarks
from tests.report.summaries import Page, decided, markdown, page, trained


def test_a_threshold_is_shown_with_what_follows_from_it_and_their_intervals():
    row = decided().metrics["horizons"]["365"]["thresholds"][0]
    cells = [
        "{:.1f}{} ({:.1f} to {:.1f})".format(
            100 * e["value"], sign, 100 * e["low"], 100 * e["high"]
        )
        for e, sign in ((row["alerted"], ""), (row["sensitivity"], "%"), (row["ppv"], "%"))
    ]
    text = page(decided()).sections["decisions"]
    assert f"365 days 20% {' '.join(cells)}" in text
    assert "99% No risk is this high" in text
    assert f"| 365 days | 20% | {cells[0]} |" in markdown(decided())


def test_the_verdict_gives_the_main_result_and_the_standing_against_an_existing_score():
    verdict = page(decided()).sections["verdict"]
    assert re.search(r"At 365 days, .* This is the AUC, 0\.\d\d \(", verdict)
    assert "It is better than “age score”." in verdict


@pytest.mark.parametrize("min_count", [1, 11])
def test_curves_and_bands_are_drawn_inside_their_frames(min_count):
    drawn = [a for tag, a in page(decided(min_count=min_count)).elements if "points" in a]
    corners = [float(n) for line in drawn for n in re.split("[ ,]", line["points"]) if n]
    assert len(drawn) > 10 and min(corners) > 0 and max(corners) < 460


def test_the_decision_curve_names_only_thresholds_at_which_the_model_clearly_wins():
    def row(threshold, low, everyone):
        benefit = {"value": low + 0.01, "low": low, "high": low + 0.02}
        rival = {"value": everyone}
        return {"threshold": threshold, "net_benefit": benefit, "net_benefit_of_all": rival}

    curve = [row(0.1, 0.2, 0.21), row(0.2, 0.1, 0.05), row(0.3, 0.05, -0.1), row(0.4, -0.01, -1)]
    figure = curves.decision_curve({"days": 30, "decision_curve": curve})
    assert figure.caption.endswith("at 20% to 30%.")
    heights = [
        line.attrib["points"] for line in ElementTree.fromstring(figure.svg).iter("polyline")
    ]
    assert max(map(float, re.findall(r",(\S+)", " ".join(heights)))) <= 230  # the plot's floor


def test_every_outcome_has_its_own_thresholds_and_its_line_in_the_verdict():
    metrics = decided().metrics
    both = dict.fromkeys(("death", "stroke"), metrics["outcomes"]["death"])
    for min_count in (1, 11):
        sections = page(trained(metrics=metrics | {"outcomes": both}, min_count=min_count)).sections
        assert "Outcome: stroke At each threshold" in sections["decisions"]
        assert sections["decisions"].count("Decision curve at 365 days") == 2
        assert "For stroke: At 365 days" in sections["verdict"]


def test_descriptions_and_the_names_of_groups_stay_text():
    shown = page(decided())
    assert "<i>Sepsis</i>" in shown.sections["decisions"] and "<i>North" in shown.text
    assert "i" not in shown.tags()


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("evaluation.thresholds=[20]", "Write 20% as 0.2"),
        ("evaluation.groups=[site]", 'evaluation: "site" is no attribute'),
        ("evaluation.compare=[apache]", "source.visits.attributes"),
        ("report.min_count=0", "at least 1"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_work(tmp_path, setting, words):
    with pytest.raises(UsageError, match=words):
        run("run", deliver(tmp_path / "data"), tmp_path / "out", setting)


@pytest.mark.slow
def test_a_run_and_an_evaluation_report_on_their_own_landmarks(tmp_path, simulated):
    data, out = tmp_path / "data", tmp_path / "out"
    shutil.copytree(simulated, data)
    site = pl.format("Site {}", pl.int_range(pl.len()) % 2)
    edit_table(data, "patients", lambda rows: rows.with_columns(site=site))
    quick = ("model.kind=linear", "evaluation.baselines=false", "splits.held_out=0.5")
    first = run("run", data, out, *quick, "source.subjects.attributes=[site, anchor_age]")
    assert "Site 1" not in (out / "report.html").read_text() + json.dumps(first.summary)

    asked = {"evaluation.thresholds": [0.2], "evaluation.groups": ["site"], "report.min_count": 11}
    asked |= {"evaluation.compare": ["anchor_age"]}
    again = ehrpipe.train(out, settings=asked)
    assert [name for name, did in again.summary["stages"].items() if did == "ran"] == ["evaluate"]
    evaluated = ehrpipe.evaluate(data, out, tmp_path / "elsewhere", settings=asked)
    for result, folder in ((again, out), (evaluated, tmp_path / "elsewhere")):
        rows = result.predictions().filter(split="held_out")
        horizon = result.summary["metrics"]["horizons"]["365"]
        assert horizon["thresholds"][0]["alerts"] == (rows["risk_365d"] >= 0.2).sum()
        groups = {group["name"]: group["landmarks"] for group in horizon["subgroups"]["site"]}
        assert groups == dict(rows["site"].value_counts().rows())
        shown = Page((folder / "report.html").read_text())
        assert [name for name, text in shown.sections.items() if "Site 1" in text] == [
            "performance"
        ]
        assert "existing score “anchor_age”" in shown.text and "ever recorded" in shown.text
        assert f"Subjects {round(300 / 11) * 11} " in shown.sections["cohort"]


@pytest.mark.parametrize("min_count", [1, 11])
def test_an_existing_risk_gets_its_calibration_and_a_decision_curve(min_count):
    landmarks, risks = draw_landmarks(600)
    texts = [f"{risk / 2:.4f}" for risk in risks[:, 0, 0]]
    extras = Extras(
        lambda _: Inputs([], np.empty((600, 0)), landmarks.age_years[:, None]),
        scores=[Attribute("old risk", texts, np.arange(600))],
    )
    metrics = measure(landmarks, risks, ["death"], [365], extras=extras)
    summary = trained(metrics=metrics, min_count=min_count)
    text = page(summary).sections["performance"]
    assert "Calibration of “old risk” at 365 days" in text and "beside “old risk”" in text
    [score] = without_small_counts(summary).metrics["horizons"]["365"]["scores"]
    implied = [point["observed"] * point["landmarks"] / 11 for point in score["calibration"]]
    assert (implied == pytest.approx(np.round(implied))) == (min_count == 11)
