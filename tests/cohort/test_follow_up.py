from datetime import date, timedelta

import pytest

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.validation.checks import limits
from ehrpipe.validation.cohort_checks import follow_up_measures
from tests.engine import small_study

YEAR = ("outcome: death", "task.horizons_days=365")
PERIODS = "source.follow_up_ends={periods: {file: periods, start: from, end: to}%s}"
TABLES = {
    "subjects": "id,birth,death\na,1950-01-01,\nb,1940-01-01,2021-03-20\nc,1980-01-01,",
    "visits": """
        id,visit,start,end
        a,1,2021-01-13,2021-01-15
        b,2,2021-02-14,2021-02-18
        c,3,2021-05-20,2021-05-21""",
}


def measures(study):
    found = follow_up_measures(study.task, study.chain.follow_up, [study.facts])
    return {measure.name: measure for measure in found}


def test_periods_that_touch_or_overlap_are_one_and_a_gap_ends_follow_up(tmp_path):
    periods = """
        id,from,to
        a,2021-01-01,2021-01-31
        a,2021-02-01,2021-02-28
        a,2021-03-02,2023-12-31
        b,2021-03-01,2021-03-31
        b,2021-01-01,2021-02-28
        c,2020-01-01,2021-06-30
        c,2021-06-01,2023-12-31"""
    study = small_study(tmp_path, *YEAR, PERIODS % "", periods=periods, **TABLES)
    assert study.fates() == [(44, 0), (30, 1), (365, 0)]


@pytest.mark.parametrize("end", ["", "9999-12-31"])
@pytest.mark.parametrize(("until", "days"), [("", 125), (", until: 2021-06-30", 166)])
def test_an_open_period_ends_when_stated_or_with_the_data(tmp_path, end, until, days):
    periods = f"id,from,to\na,2020-01-01,{end}"
    study = small_study(tmp_path, *YEAR, PERIODS % until, periods=periods, **TABLES)
    assert study.fates()[0] == (days, 0)
    assert study.counts["ledger"]["follow_up"] == {"kept": 1, "set_aside": {}}


def test_a_stray_future_date_does_not_move_the_end_of_the_data(tmp_path):
    tables = TABLES | {"visits": TABLES["visits"] + "\n        c,4,2081-05-20,2081-05-20"}
    study = small_study(tmp_path, *YEAR, "source.follow_up_ends=end_of_data", **tables)
    assert study.fates()[0] == (125, 0)
    assert "2081" in measures(study)["stray_future_dates"].detail


def test_visits_that_are_planned_do_not_move_the_end_of_the_data(tmp_path):
    days = [date(2021, 1, 1) + timedelta(n) for n in range(20)]
    days += [date.today() + timedelta(10 + n) for n in range(4)]
    visits = "\n".join(["id,visit,start,end", *(f"a,{day},{day},{day}" for day in days)])
    study = small_study(tmp_path, *YEAR, "source.follow_up_ends=end_of_data", visits=visits)
    assert (study.fates()[0], study.chain.follow_up.strays) == ((19, 0), 4)


@pytest.mark.parametrize(("is_derived", "alike"), [(True, 8), (False, 0)])
def test_periods_that_end_a_fixed_time_after_the_last_record_are_noticed(
    tmp_path, is_derived, alike
):
    days = {f"s{n}": date(2020, 1, 1) + timedelta(11 * n) for n in range(8)}
    ends = {s: day + timedelta(60) if is_derived else "2020-12-31" for s, day in days.items()}
    study = small_study(
        tmp_path,
        *YEAR,
        PERIODS % "",
        subjects="id,birth,death\n" + "\n".join(f"{s},1950-01-01," for s in days),
        visits="id,visit,start,end\n" + "\n".join(f"{s},{s},{d},{d}" for s, d in days.items()),
        periods="id,from,to\n" + "\n".join(f"{s},2019-01-01,{end}" for s, end in ends.items()),
    )
    found = measures(study)["follow_up_after_last_record"]
    assert (found.failed, found.total) == (alike, 8)


def failing(study):
    shares = {name: m.failed / max(m.total, 1) for name, m in measures(study).items()}
    return [n for n, m in measures(study).items() if shares[n] > limits(m, ValidationSettings())[1]]


@pytest.mark.parametrize(
    ("rule", "living_days", "dead_days", "settings", "fails"),
    [
        # Days from the only visit to the end of follow-up. The dead die after 100 days.
        ("periods", 0, 100, (), ["follow_up_at_last_visit"]),
        ("periods", 60, 160, (), ["follow_up_after_last_record"]),
        ("periods", 60, 160, ("task.horizons_days=30",), []),
        ("periods", 365, 100, (), []),
        ("periods", 365, 10, (), ["deaths_after_follow_up"]),
        ("periods", 365, 10, ("task.horizons_days=30",), []),
        ("periods", 365, 10, ("source.deaths_after_follow_up=censor",), []),
        ("periods", 0, 10, ("source.follow_up_ends=end_of_data",), []),
        ("periods", 0, 10, ("source.follow_up_ends=last_record",), []),
        ("column", 0, 100, (), []),
        ("column", 365, 10, (), ["deaths_after_follow_up"]),
        ("column", 365, None, (), []),
        ("column", None, None, (), ["landmarks_without_follow_up"]),
    ],
)
def test_follow_up_that_biases_the_labels_fails_unless_it_was_chosen(
    tmp_path, rule, living_days, dead_days, settings, fails
):
    def after(n, days):
        return "" if days is None else date(2020, 1, 1) + timedelta(11 * n + days)

    ends = {n: after(n, living_days if n < 6 else dead_days) for n in range(8)}
    people = (f"{n},1950-01-01,{after(n, None if n < 6 else 100)},{ends[n]}" for n in ends)
    study = small_study(
        tmp_path,
        *YEAR,
        PERIODS % "" if rule == "periods" else "source.follow_up_ends=seen",
        *settings,
        subjects="\n".join(["id,birth,death,seen", *people]),
        visits="id,visit,start,end\n"
        + "\n".join(f"{n},{n},{after(n, 0)},{after(n, 0)}" for n in ends),
        periods="id,from,to\n" + "\n".join(f"{n},2019-01-01,{end}" for n, end in ends.items()),
    )
    assert failing(study) == fails


def test_days_of_follow_up_count_from_the_current_or_an_earlier_discharge(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: death, landmarks: {file: cohort, time: day}",
        "source.follow_up_ends={days_after_landmark: 30}",
        visits="id,visit,start,end\na,1,2020-01-01,2020-01-05\na,2,2020-06-01,2020-06-02",
        cohort="id,day\na,2019-12-31\na,2020-01-02\na,2020-01-25\na,2020-05-31",
    )
    assert study.fates() == [(0, 0), (30, 0), (10, 0), (0, 0)]
