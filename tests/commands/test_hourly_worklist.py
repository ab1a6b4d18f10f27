"""A model of `every` lists the people who are in hospital now, and the other commands follow it."""

from datetime import datetime, timedelta

import polars as pl
import pytest

from ehrpipe import predict
from ehrpipe.commands.export_meds import export_meds
from ehrpipe.commands.inspect import trace
from ehrpipe.errors import DataError, UsageError
from tests.deliveries import LINEAR, deliver, run

pytestmark = pytest.mark.slow

TASK = """task={landmarks: {every: 8h}, outcomes: {
    icu: {codes: ICU, once_per: stay, until: discharge, horizons_days: [6h]},
    back: {event: next_visit, horizons_days: [1]}}}"""
NOW, HOUR = datetime(2021, 6, 30, 12, 30), timedelta(hours=1)
# Each stay has its start, its end and its codes, in hours from now.
WARD = {
    "sick": [(-23, None, {"SICK": -22})],
    "well": [(-9, None, {"WELL": -8, "PULSE": 0})],
    "left": [(-10, -1, {"SICK": -9})],
    "just-came": [(-2, None, {"SICK": -1})],
    "transferred": [(-15.5, None, {"SICK": -15, "ICU": -0.5})],
    "transferred-last-time": [(-200, -150, {"ICU": -180}), (-8, None, {"WELL": -7})],
}


def export(folder, people):
    subjects, visits, events = ["id,birth,death"], ["id,visit,start,end"], ["id,visit,code,time"]
    for name, stays in people.items():
        subjects.append(f"{name},1950-01-01,")
        for start, end, codes in stays:
            ended = "" if end is None else NOW + end * HOUR
            visits.append(f"{name},{name}{start},{NOW + start * HOUR},{ended}")
            events += [f"{name},{name}{start},{c},{NOW + at * HOUR}" for c, at in codes.items()]
    tables = {"subjects": subjects, "visits": visits, "events": events}
    return deliver(folder, **{name: "\n".join(lines) for name, lines in tables.items()})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, people = tmp_path_factory.mktemp("hourly"), {}
    for n in range(300):
        moves = {"ICU": -9000 + 20} if n % 10 < (1, 8)[n % 2] else {}
        stay = -9000, -9000 + 30, {("WELL", "SICK")[n % 2]: -9000 + 1, "PULSE": -9000 + 2} | moves
        people[f"s{n}"] = [stay, *[(-9000 + 44, -9000 + 50, {})] * (n % 3 == 0)]
    run("run", export(folder / "data", people), folder / "out", TASK, *LINEAR)
    return folder / "out"


def test_it_lists_those_in_hospital_and_at_risk_by_their_latest_landmark(model, tmp_path):
    data = export(tmp_path, WARD)
    rows = predict(data, model, worklist=True, horizon="6h", accept_drift=True)
    ages = dict(rows.select("subject_id", (pl.col("landmark_age_days") * 24).round()).rows())
    assert ages == {"sick": 7, "well": 1, "transferred-last-time": 0}
    assert rows["subject_id"][0] == "sick"
    scored = predict(data, model, accept_drift=True)
    both = rows.join(scored, ["subject_id", "prediction_time", "outcome"])
    assert both["risk_6h"].to_list() == pytest.approx(both["risk_6h_right"].to_list())
    assert len(both) == 3
    with pytest.raises(UsageError, match='choose one of those of "icu": 6h'):
        predict(data, model, worklist=True, horizon=1)


def test_a_list_is_refused_if_its_data_is_older_than_its_horizon(model, tmp_path):
    with pytest.raises(DataError, match=r"worklist_current.*12 hours old"):
        predict(export(tmp_path / "data", WARD), model, tmp_path / "2021-07-01.csv", worklist=True)


def test_the_meds_export_has_a_folder_for_each_outcomes_own_horizons(model, tmp_path):
    export_meds(model, tmp_path / "meds")
    labels = tmp_path / "meds" / "labels"
    assert {str(p.relative_to(labels)) for p in labels.glob("*/*")} == {"icu/6h", "back/1d"}
    assert pl.read_parquet(labels / "icu/6h/0.parquet")["boolean_value"].sum() == 150


def test_inspect_shows_the_steps_and_each_outcomes_own_risks(model):
    sections = list(trace(model, "s1"))
    risks = [rows.columns[2:] for title, rows in sections if title == "Risk by landmark"]
    assert risks == [["risk_6h"], ["risk_1d"]]
    assert len(dict(sections)["Steps"]) == 4
    assert "Codes and traits that move the last 6-hour risk most" in dict(sections)
