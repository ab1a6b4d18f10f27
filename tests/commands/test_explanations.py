"""An explanation has one row for each test, with the latest result that the landmark knew."""

from datetime import datetime

import pytest

import ehrpipe
from tests.deliveries import LINEAR, deliver, run

pytestmark = pytest.mark.slow

NAMES = "source.events.events.descriptions={file: names, code: code, text: text}"
# Each is a visit's day, with its creatinine and its nitrite.
ANN = [("2020-01-01", "0.6", "negative"), ("2020-02-01", "9.5", "positive")]
ANN += [("2020-03-01", ">12", "negative")]


def delivery(folder):
    people = {"ann": ("", ANN)}
    for n in range(200):
        is_ill = n % 2
        result = ("2020-01-01", f"{1 + 5 * is_ill + n / 100:.2f}", ("negative", "positive")[is_ill])
        people[f"s{n}"] = ("2020-03-01" if n % 10 < (1, 8)[is_ill] else "", [result])
    subjects, visits = ["id,birth,death"], ["id,visit,start,end"]
    events = ["id,visit,code,value,unit"]
    for name, (death, seen) in people.items():
        subjects.append(f"{name},1950-01-01,{death}")
        for day, creatinine, nitrite in seen:
            visits.append(f"{name},{name}{day},{day},{day}")
            events.append(f"{name},{name}{day},CREA,{creatinine},mg/dL")
            events.append(f"{name},{name}{day},NIT,{nitrite},")
    names = ["code,text", "CREA,Creatinine <b>", "NIT,Nitrite"]
    tables = {"subjects": subjects, "visits": visits, "events": events, "names": names}
    return deliver(folder, **{name: "\n".join(lines) for name, lines in tables.items()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("explained")
    run("run", delivery(root / "data"), root / "out", *LINEAR, NAMES)
    return root


@pytest.fixture(scope="module")
def ann(folder):
    return ehrpipe.open_run(folder / "out").subject("ann")


def test_a_test_has_one_row_whatever_its_bins_or_words_and_shows_nothing_later(ann):
    rows = ann.explain(at="2020-02-15").sort("code")
    assert rows.columns[:3] == ["code", "description", "risk_added"]
    assert rows.drop("risk_added").rows() == [
        ("CREA", "Creatinine <b>", 9.5, None, "mg/dL", datetime(2020, 2, 1)),
        ("NIT", "Nitrite", None, "positive", None, datetime(2020, 2, 1)),
    ]


def test_a_result_beyond_a_limit_is_shown_as_the_source_wrote_it(ann):
    assert ann.explain().filter(code="CREA")["value", "value_text"].rows() == [(12, ">12")]


def test_a_worklist_gives_each_reason_in_words_with_its_result_and_date(folder):
    asked = {"worklist": True, "as_of": "2020-02-15", "accept_drift": True}
    rows = ehrpipe.predict(folder / "data", folder / "out", **asked)
    reasons = rows["reasons"].str.replace_all(r" \+0\.\d{3}", "").str.split("; ").list.sort()
    assert reasons.filter(rows["subject_id"] == "s199").to_list() == [
        [
            "Creatinine <b> (CREA): 7.99 mg/dL on 2020-01-01",
            "Nitrite (NIT): positive on 2020-01-01",
        ]
    ]


@pytest.mark.parametrize("landmarks", ["{every: 6h}", "{after_visit_start: [6h, 12h]}"])
def test_inside_a_stay_the_result_is_the_latest_that_the_landmark_knew(tmp_path, landmarks):
    subjects, visits = ["id,birth,death"], ["id,visit,start,end"]
    events = ["id,visit,code,time,value,unit"]
    for n in range(60):
        subjects.append(f"s{n},1950-01-01,{'2020-01-20' if n % 2 else ''}")
        visits.append(f"s{n},{n},2020-01-01 00:30,{'2020-01-01 20:00' if n else ''}")
        events += [f"s{n},{n},CREA,2020-01-01 {h:02}:00,{h + n % 2},mg/dL" for h in (2, 5, 7, 13)]
    tables = {"subjects": subjects, "visits": visits, "events": events}
    data = deliver(tmp_path / "data", **{name: "\n".join(rows) for name, rows in tables.items()})
    task = f"task={{outcome: death, horizons_days: [30], landmarks: {landmarks}}}"
    result = run("run", data, tmp_path / "out", *LINEAR, task)
    for subject in ("s0", "s2"):  # the first has not left yet
        for at, hour in (("06:30", 5), ("12:30", 7)):
            rows = result.subject(subject).explain(at=f"2020-01-01 {at}")
            assert rows["value", "unit", "time"].rows() == [
                (hour, "mg/dL", datetime(2020, 1, 1, hour))
            ]
