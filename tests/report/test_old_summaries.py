"""A summary that an older release wrote becomes one of today, and is reported like any other."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from ehrpipe.results.summary import Summary
from ehrpipe.store.upgrade.old_summaries import upgraded_summary
from tests.report.summaries import page


def stored(number):
    with zipfile.ZipFile(Path(__file__).parents[1] / "cases" / f"format-{number}.zip") as archive:
        return json.loads(archive.read("out/runs/000001.json"))["summary"]


@pytest.mark.parametrize("number", [1, 2])
def test_an_older_summary_keeps_its_figures_under_todays_keys(number):
    old = stored(number)
    new = upgraded_summary(old)
    assert old == stored(number) and upgraded_summary(new) == new
    assert "incidence" not in new and new["by_outcome"][0]["incidence"] == old["incidence"]
    first = new["metrics"]["outcomes"][new["task"]["outcomes"][0]]
    assert first["horizons"] == new["metrics"]["horizons"]
    assert first["horizons"]["365"]["events"] == old["metrics"]["horizons"]["365"]["events"]
    assert new["verdict"] == "passed" and "Cumulative incidence" in page(Summary(**new)).text


@pytest.mark.parametrize("number", [1, 2])
def test_the_counts_in_older_notes_do_not_reach_a_report(number):
    assert "of the subjects" in stored(number)["metrics"]["horizons"]["365"]["note"]
    text = page(replace(Summary.from_dict(stored(number)), min_count=11)).sections["performance"]
    assert "in fewer than 10 subjects" in text and "of the subjects" not in text


def test_the_trees_are_no_baseline_where_they_are_a_member():
    def baselines(summary):
        horizon = upgraded_summary(summary)["metrics"]["horizons"]["365"]
        return [each["name"] for each in horizon["baselines"]]

    old, name = stored(2), "gradient boosting on code counts"
    horizon = old["metrics"]["outcomes"]["death"]["horizons"]["365"]
    horizon["baselines"] = [horizon["members"][0] | {"name": n} for n in ("no covariates", name)]
    assert baselines(old) == ["no covariates"]
    assert name in baselines(stored(1))


def test_an_older_behrt_shares_its_weight_with_its_linear_path_and_its_figures_say_so():
    assert upgraded_summary(stored(1))["model"]["weights"] == {"behrt": 1}
    new = upgraded_summary(stored(2))
    assert new["model"]["weights"] == pytest.approx(
        {"behrt": 1 / 6, "linear": 1 / 2, "boosted": 1 / 3}
    )
    behrt, *_ = new["metrics"]["outcomes"]["readmission"]["horizons"]["365"]["members"]
    assert "with its linear path" in behrt["note"]
