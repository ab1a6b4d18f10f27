"""Landmarks on a grid, horizons of hours, and outcomes that count once in each stay."""

from datetime import date, datetime, timedelta

import polars as pl
import pytest

from ehrpipe.cohort import stay_times
from ehrpipe.commands.export_meds import uncensored
from ehrpipe.errors import UsageError
from ehrpipe.results.wording import describe_landmarks, describe_task
from ehrpipe.tensors.labels import CENSORED, COMPETING, OCCURRED
from tests.deliveries import deliver, run
from tests.engine import planned, refusal, small_study

DAILY = "landmarks: {every: 1d}"
TWO_STAYS = """
    id,visit,start,end,kind
    a,1,2020-01-01 08:00,2020-01-04 12:00,ward
    a,2,2020-01-10 08:00,2020-01-13 12:00,ward"""
TRANSFERS = """
    id,visit,code,time
    a,1,ICU,2020-01-02 20:00
    a,1,ICU,2020-01-04 10:00
    a,2,ICU,2020-01-12 20:00"""


def test_the_grid_runs_from_the_start_to_just_before_the_end_or_to_the_end_of_the_data(tmp_path):
    visits = """
        id,visit,start,end
        a,closed,2020-01-01 08:30,2020-01-01 11:30
        a,open,2020-01-05 08:00,
        a,stale,2018-01-01 08:00,"""
    events = "id,visit,code,time\na,open,X,2020-01-05 10:00"
    task = "outcome: death, landmarks: {every: 1h}"
    study = small_study(tmp_path, task, visits=visits, events=events)
    assert study.times == ["a 01-01 09:30", "a 01-01 10:30", "a 01-05 09:00", "a 01-05 10:00"]
    assert study.labels["source_visit_id"].to_list() == ["closed", "closed", "open", "open"]
    assert describe_landmarks(study.task.landmarks).startswith("Every hour through each visit")


def test_an_event_exactly_so_many_hours_on_lies_at_that_horizon(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: {codes: ICU}, landmarks: {every: 1h}",
        f"task.horizons_days=[{', '.join(f'{hours}h' for hours in range(1, 35))}]",
        visits=TWO_STAYS,
        events=TRANSFERS,
    )
    assert study.labels["event"].to_list() == [CENSORED] + [OCCURRED] * 34
    assert tuple(study.labels["duration_days"][:0:-1]) == study.task.horizons_days


def test_each_outcome_is_censored_at_its_own_longest_horizon(tmp_path):
    outcomes = "outcomes: {soon: {event: death, horizons_days: [6h, 12h]}, late: death}"
    study = small_study(tmp_path, outcomes, subjects="id,birth,death\na,1950-01-01,2020-01-08")
    assert (study.fates("soon"), study.fates("late")) == ([(0.5, CENSORED)], [(3, OCCURRED)])
    assert study.task.outcome_horizons == ((0.25, 0.5), (30,))
    assert study.task.horizons_days == (0.25, 0.5, 30)


def test_a_task_needs_no_horizons_if_its_outcomes_have_them(tmp_path):
    task = planned(deliver(tmp_path), "task.outcome={event: death, horizons_days: 6h}").config.task
    assert task.horizons_days == task.all_horizons == (0.25,)


def test_the_hours_of_the_last_day_of_follow_up_count(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: death, landmarks: {after_visit_start: [2h, 13h]}",
        "task.horizons_days=6h",
        "source.follow_up_ends=2020-01-01",
        visits=TWO_STAYS,
    )
    assert study.fates()[:2] == [(0.25, CENSORED), (0.12, CENSORED)]
    kept = uncensored(study.labels, 0.25, date(2020, 1, 1), until_discharge=False)
    assert kept["prediction_time"].to_list() == [datetime(2020, 1, 1, 10)]


@pytest.mark.parametrize(("washout", "landmarks"), [("36h", 1), ("37h", 0)])
def test_a_washout_of_hours_goes_by_the_clock(tmp_path, washout, landmarks):
    task = f"outcome: death, landmarks: {{first: ICU, washout_days: {washout}}}"
    assert len(small_study(tmp_path, task, visits=TWO_STAYS, events=TRANSFERS).labels) == landmarks


def test_the_first_transfer_of_a_stay_ends_its_risk_and_the_next_stay_starts_anew(tmp_path):
    task = f"{DAILY}, outcome: {{codes: ICU, once_per: stay, until: discharge}}"
    study = small_study(tmp_path, task, visits=TWO_STAYS, events=TRANSFERS)
    assert study.times == ["a 01-02 08:00", "a 01-11 08:00", "a 01-12 08:00"]
    assert study.fates() == [(0.5, OCCURRED), (1.5, OCCURRED), (0.5, OCCURRED)]
    assert "The first occurrence of ICU in each stay before discharge" in describe_task(study.task)


def test_the_cohort_is_counted_in_stays_and_episodes(tmp_path):
    task = f"task={{{DAILY}, outcome: {{codes: ICU, once_per: stay, until: discharge}}}}"
    data = deliver(tmp_path / "data", visits=TWO_STAYS, events=TRANSFERS)
    summary = run("validate", data, tmp_path / "out", task).summary
    cohort = summary["cohort"]["all"]
    assert (cohort["stays"], cohort["episodes"], cohort["outcomes"]) == (2, 2, 3)
    assert summary["outcomes"] == 2
    assert "Steps per subject" in (tmp_path / "out" / "report.html").read_text()


def test_without_until_a_stay_with_no_transfer_is_followed_past_its_discharge(tmp_path):
    outcomes = """outcomes: {
        anywhere: {codes: ICU, once_per: stay}, there: {any: [anywhere], until: discharge}}"""
    events = "id,visit,code,time\na,2,ICU,2020-01-12 08:00"
    study = small_study(tmp_path, f"{DAILY}, {outcomes}", visits=TWO_STAYS, events=events)
    assert study.fates("anywhere") == [(10, OCCURRED), (9, OCCURRED), (8, OCCURRED), (1, OCCURRED)]
    assert study.fates("there")[0] == (2.17, COMPETING)


def test_a_code_at_the_end_of_one_stay_is_not_of_the_stay_that_starts_then(tmp_path):
    visits = """
        id,visit,start,end
        a,1,2020-01-01 08:00,2020-01-01 12:00
        a,2,2020-01-01 12:00,2020-01-03 08:00"""
    task = f"{DAILY}, outcome: {{codes: ICU, once_per: stay}}"
    study = small_study(tmp_path, task, visits=visits, events="id,visit,code\na,1,ICU")
    assert study.times == ["a 01-02 12:00"]


def test_an_outcome_known_only_by_its_date_has_no_horizon_of_hours(tmp_path):
    data = deliver(tmp_path, subjects="id,birth,death\na,1950-01-01,2020-01-04", visits=TWO_STAYS)
    assert "outcome_has_hour" in refusal(data, "task.landmarks.every=6h", "task.horizons_days=6h")


def test_too_many_landmarks_are_refused_before_they_are_made(tmp_path):
    start = datetime(1960, 1, 1, 8)
    end = start + timedelta(minutes=stay_times.MAX_LANDMARKS + 2)
    visits = pl.DataFrame({"id": "a", "visit": "v1", "start": str(start), "end": str(end)})
    with pytest.raises(UsageError, match=r"20,000,001 landmarks, and the limit is 20,000,000"):
        small_study(tmp_path, "outcome: death, landmarks: {every: 1min}", visits=visits.write_csv())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("landmarks.every=0h", "task.landmarks.every: must be at least a minute"),
        ("landmarks.every=-1h", 'task.landmarks.every: "-1h" is no length of time'),
        ("landmarks.every=6", "Write a number with m, h or d"),
        ("landmarks={every: 1h, first: X}", "give one of visit_end, `every`"),
        ("horizons_days=0h", "task.horizons_days: each must be above 0"),
        ("horizons_days=soon", "task.horizons_days: expected a number of days, or of hours"),
        ("gap_days=-6h", "task.gap_days: cannot be negative"),
        ("outcome={codes: X, horizons_days: -6h}", "task.outcome.horizons_days: each must be"),
        ("outcome={codes: X, once_per: stay}", "counts once per stay, but predictions are made"),
        ("outcome={codes: X, once_per: stay, recurrent: true}", "once_per: contradicts"),
        ("outcome={event: death, once_per: stay}", "once_per: applies only to codes"),
        ("outcome={codes: X, rises_by: 1}", "task.outcome.within_days: `rises_by` needs it"),
        ("outcome={codes: X, rises_by: 1, within_days: 0}", "within_days: must be above 0"),
        ("outcome={codes: X, rises_times: 1, within_days: 1}", "rises_times: must be above 1"),
        ("outcome={codes: X, rises_by: 1, falls_by: 1, within_days: 1}", "join them with `any`"),
        ("outcome={codes: X, within_days: 1}", "within_days: applies only with"),
    ],
)
def test_a_setting_that_means_nothing_is_refused(tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        planned(deliver(tmp_path), f"task.{setting}")


def test_the_leak_audit_judges_each_outcome_at_its_own_horizon(tmp_path):
    subjects, visits, events = ["id,birth,death"], ["id,visit,start,end"], ["id,visit,code,time"]
    for n in range(80):
        subjects.append(f"s{n},1950-01-01,{'2020-01-20' if n % 8 < 2 else ''}")
        visits.append(f"s{n},{n},2020-01-01 08:30,2020-01-02 08:30")
        events.append(f"s{n},{n},PULSE,2020-01-01 09:00")
        if n % 2:  # the treatment is recorded two hours before what it treats
            events += [f"s{n},{n},DRUG,2020-01-01 20:00", f"s{n},{n},SHOCK,2020-01-01 22:00"]
    tables = {"subjects": subjects, "visits": visits, "events": events}
    outcomes = "outcomes: {shock: {codes: SHOCK, horizons_days: [3h]}, death: death}"
    study = small_study(
        tmp_path,
        f"landmarks: {{every: 1h}}, {outcomes}",
        "splits={tuning: 0, held_out: 0}",
        **{name: "\n".join(lines) for name, lines in tables.items()},
    )
    details = {check["name"]: check["detail"] for check in study.chain.checks}
    assert details["telling_code"] == "for shock: DRUG"
