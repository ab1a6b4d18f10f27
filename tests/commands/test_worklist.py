"""A worklist holds the living who are still at risk, and uses nothing after its time."""

import json

import polars as pl
import pytest

from ehrpipe import export_model, predict
from ehrpipe.errors import DataError, UsageError
from tests.cohort.wards import IN_HOSPITAL, wards
from tests.deliveries import LINEAR, QUICK_MODEL, deliver, run

pytestmark = pytest.mark.slow

TASK = """task={outcomes: {death: death, stroke: {codes: [STROKE]}}, horizons_days: [30, 365],
               eligibility: {without_codes: [{codes: HOSPICE}, {codes: FLU, within_days: 30}]}}"""

# Each visit is (day, code), and the list is made on 2021-06-30.
WARD = {
    "sick": (None, [("2021-01-01", "WELL"), ("2021-06-20", "SICK")]),
    "well": (None, [("2021-05-01", "WELL")]),
    "dead": ("2021-06-30", [("2021-06-01", "SICK")]),
    "dies-later": ("2021-07-01", [("2021-06-01", "WELL")]),
    "long-ago": (None, [("2020-06-01", "SICK")]),
    "comes-later": (None, [("2021-07-05", "SICK")]),
    "sick-later": (None, [("2021-06-02", "WELL"), ("2021-07-02", "SICK")]),
    "had-stroke": (None, [("2021-03-01", "WELL"), ("2021-04-01", "STROKE")]),
    "in-hospice": (None, [("2021-03-01", "SICK"), ("2021-04-01", "HOSPICE")]),
}
AS_OF = "2021-06-30"


def export(folder, people, until="9999"):
    subjects, visits, events = ["id,birth,death"], ["id,visit,start,end"], ["id,visit,code"]
    for name, (death, seen) in people.items():
        subjects.append(f"{name},1950-01-01,{death if death and death <= until else ''}")
        for day, code in (visit for visit in seen if visit[0] <= until):
            visits.append(f"{name},{name}{day},{day},{day}")
            events.append(f"{name},{name}{day},{code}")
    tables = {"subjects": subjects, "visits": visits, "events": events}
    return deliver(folder, **{name: "\n".join(lines) for name, lines in tables.items()})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, people = tmp_path_factory.mktemp("worklist"), {}
    for n in range(300):
        dies = n % 10 < (1, 8)[n % 2]
        later = [("2020-01-20", "STROKE")] * (n % 7 == 0)
        people[f"s{n}"] = ("2020-03-01" * dies, [("2020-01-01", ("WELL", "SICK")[n % 2]), *later])
    data = export(folder / "data", people)
    run("run", data, folder / "out", TASK, "model.kind=linear", "evaluation.baselines=false")
    return folder / "out"


def listed(model, data, **options):
    return predict(data, model, worklist=True, **options)


def test_it_ranks_the_living_and_eligible_from_their_latest_landmark(model, tmp_path):
    rows = listed(model, export(tmp_path, WARD), as_of=AS_OF)
    assert set(rows["subject_id"]) == {"sick", "well", "dies-later", "sick-later", "had-stroke"}
    assert rows["risk_365d"].is_sorted(descending=True)
    assert rows["rank"].to_list() == [1, 2, 3, 4, 5]
    top = rows.row(0, named=True)
    assert (top["subject_id"], top["source_visit_id"]) == ("sick", "sick2021-06-20")
    assert (top["landmark_age_days"], top["outcome"]) == (10, "death")
    assert top["reasons"].startswith("SICK +0.")


def test_a_code_with_a_look_back_keeps_a_subject_off_it_only_for_that_long(model, tmp_path):
    days = {"recovered": "2021-05-30", "ill": "2021-05-31"}
    people = {name: (None, [("2021-01-01", "WELL"), (day, "FLU")]) for name, day in days.items()}
    names = set(listed(model, export(tmp_path, WARD | people), as_of=AS_OF)["subject_id"])
    assert names & days.keys() == {"recovered"}


def test_its_risks_are_those_of_predict_and_nothing_later_changes_it(model, tmp_path):
    whole, cut = export(tmp_path / "whole", WARD), export(tmp_path / "cut", WARD, AS_OF)
    rows = listed(model, whole, as_of=AS_OF)
    assert rows.equals(listed(model, cut))  # whose data ends on that day
    every = rows.join(predict(whole, model), ["subject_id", "prediction_time", "outcome"])
    assert every["risk_365d"].to_list() == pytest.approx(every["risk_365d_right"].to_list())
    assert len(every) == len(rows)


def test_another_outcome_and_horizon_decide_who_is_still_at_risk(model, tmp_path):
    data = export(tmp_path, WARD)
    stroke = listed(model, data, as_of=AS_OF, outcome="stroke", reasons=0)
    assert set(stroke["subject_id"]) == {"sick", "well", "dies-later", "sick-later"}
    soon = listed(model, data, as_of=AS_OF, horizon=30, top=2)
    assert soon["subject_id"].to_list() == ["sick", "dies-later"]


def test_a_death_long_after_all_other_rows_is_off_todays_list(model, tmp_path):
    people = {f"s{day}": (None, [(f"2021-06-{day}", "WELL")]) for day in range(10, 20)}
    data = export(tmp_path, people | {"dead": ("2022-05-01", [("2021-06-15", "SICK")])})
    assert set(listed(model, data, reasons=0)["subject_id"]) == set(people)


def test_a_delivery_too_small_to_expect_a_death_is_listed_with_a_warning(model, tmp_path, caplog):
    data = export(tmp_path, {"a": WARD["sick"]})
    (data / "subjects.csv").write_text("id,birth\na,1950-01-01\n")
    assert len(listed(model, data, reasons=0)) == 1 and "may hold the dead" in caplog.text


def test_a_list_states_its_time_and_a_rerun_with_no_deaths_leaves_it_whole(model, tmp_path):
    to, living = tmp_path / "lists" / "2021-07-06.csv", {f"s{n}": WARD["well"] for n in range(20)}
    rows = listed(model, export(tmp_path / "good", WARD), to=to, reasons=0)
    good = {path: path.read_bytes() for path in to.parent.iterdir()}
    assert set(rows["as_of"].dt.strftime("%F")) == {"2021-07-05"}
    assert json.loads(good[to.with_suffix(".summary.json")])["as_of"].startswith("2021-07-05")
    assert b"as of 2021-07-05" in good[to.with_suffix(".report.html")]

    with pytest.raises(DataError, match=r"(?s)deaths_delivered.*worklist_current.*failed\.report"):
        listed(model, export(tmp_path / "stale", living), to=to)
    assert {path: path.read_bytes() for path in good} == good
    assert json.loads(to.with_suffix(".failed.summary.json").read_text())["status"] == "failed"
    listed(model, tmp_path / "good", to=to, reasons=0)
    assert set(to.parent.iterdir()) == set(good)


def test_an_early_list_is_not_refused_for_the_history_that_nobody_has_yet(tmp_path):
    tables = {"subjects": "id,birth,death", "visits": "id,visit,start,end"}
    tables["events"] = "id,visit,code"
    for n in range(60):
        tables["subjects"] += f"\ns{n},1950-01-01,{'2020-03-20' * (n % 2)}"
        for month in (1, 2, 3):
            tables["visits"] += f"\ns{n},{n}-{month},2020-0{month}-01 08:00,2020-0{month}-05 08:00"
            tables["events"] += f"\ns{n},{n}-{month},DX"
    data, out = deliver(tmp_path / "data", **tables), tmp_path / "out"
    run("run", data, out, "task.landmarks={after_visit_start: [24h]}", *LINEAR)
    assert len(listed(out, data, as_of="2020-01-03", reasons=0)) == 60


def test_a_blend_gives_traits_as_reasons_and_its_zip_gives_the_same_list(tmp_path):
    people = {f"s{n}": ("2020-03-01" * (n % 4 == 0), [("2020-01-01", "SEEN")]) for n in range(80)}
    data, out = export(tmp_path / "data", people), tmp_path / "out"
    frail = [f"s{n},FRAIL" for n in range(80) if n % 4 == 0 or n % 20 == 1]
    (data / "traits.csv").write_text("\n".join(["id,code", *frail]))
    block = "source.events.traits={file: traits, code: code, static: true}"
    run("run", data, out, block, *QUICK_MODEL)
    rows = listed(out, data, as_of="2020-02-01", top=2)
    assert rows["reasons"].str.starts_with("FRAIL +0.").to_list() == [True, True]
    assert rows.equals(
        export_model(out, tmp_path / "m.zip").predict(
            data, worklist=True, as_of="2020-02-01", top=2
        )
    )


def test_a_list_with_nobody_on_it_is_an_empty_file(model, tmp_path):
    listed(model, export(tmp_path / "data", WARD), as_of="2024-01-01", to=tmp_path / "list.csv")
    assert pl.read_csv(tmp_path / "list.csv").is_empty()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worklist": True, "as_of": "03/04/2021"}, "write 2024-03-01"),
        ({"worklist": True, "as_of": "2021-06-30T08:00+02:00"}, "no offset"),
        ({"worklist": True, "outcome": "strok"}, 'Did you mean "stroke"'),
        ({"worklist": True, "horizon": 7}, "30, 365"),
        ({"top": 5}, "need --worklist"),
        ({"worklist": True, "settings": {"source.subjects.attributes": ["rank"]}}, "another col"),
    ],
)
def test_a_wrong_option_is_explained(model, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        predict(export(tmp_path, WARD), model, **options)


def test_with_landmarks_in_a_stay_it_lists_those_now_in_hospital(tmp_path):
    data, out = wards(tmp_path / "data", 200), tmp_path / "out"
    study = ("task.landmarks={after_visit_start: [24h, 48h]}", *IN_HOSPITAL)
    run("run", data, out, *study, *LINEAR)
    now, later = "2021-06-30 12:00", "2021-07-04 09:00"
    stays = {  # start, end, death
        "third-day": ("2021-06-28 08:00", later, ""),
        "dies-later": ("2021-06-29 08:00", later, later),
        "just-came": (now, later, ""),
        "went-home": ("2021-06-27 08:00", "2021-06-30 11:00", ""),
        "died": ("2021-06-27 08:00", "2021-06-30 11:00", "2021-06-30 11:00"),
        "never-closed": ("2019-06-27 08:00", "", ""),
    }

    def census(folder, until):
        tables = {"subjects": "id,birth,death", "visits": "id,visit,start,end"}
        tables["events"] = "id,visit,code,time,value"
        for name, times in stays.items():
            start, end, death = (time * (time <= until) for time in times)
            tables["subjects"] += f"\n{name},1950-01-01,{death}"
            tables["visits"] += f"\n{name},{name},{start},{end}"
            tables["events"] += f"\n{name},{name},K,{start},3"
            tables["events"] += f"\n{name},{name},K,{end},99" * bool(end)
        return deliver(folder, **tables)

    rows = listed(out, census(tmp_path / "now", now), accept_drift=True)
    ages = dict(rows.select("subject_id", "landmark_age_days").rows())
    assert ages == {"third-day": 0.17, "dies-later": 0.17}
    assert rows.equals(listed(out, census(tmp_path / "later", later), as_of=now, accept_drift=True))
