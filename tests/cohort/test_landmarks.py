import pytest

from ehrpipe.cohort import partition
from ehrpipe.errors import UsageError
from tests.deliveries import deliver
from tests.engine import Study, small_study

AT_24H = "outcome: death, landmarks: {after_visit_start: [24h]}"
STAY = "id,visit,start,end\na,1,2020-01-01 08:00,2020-01-05 12:00"


def test_a_landmark_in_a_stay_sees_earlier_visits_and_the_stay_so_far(tmp_path):
    study = small_study(
        tmp_path,
        AT_24H,
        visits=STAY + "\na,0,2019-06-01 08:00,2019-06-01 09:00",
        events="""
            id,visit,code,time
            a,0,OLD_BILL,
            a,1,AT_THE_INSTANT,2020-01-02 08:00
            a,1,DAY_BEFORE,2020-01-01
            a,1,SAME_DAY,2020-01-02
            a,1,A_MINUTE_LATER,2020-01-02 08:01
            a,1,BILL,""",
    )
    assert study.times == ["a 01-02 08:00"]
    assert study.inputs == [[["OLD_BILL"], ["AT_THE_INSTANT", "DAY_BEFORE"]]]
    assert study.labels["source_visit_id"].to_list() == ["1"]


def test_only_those_alive_and_still_there_get_a_landmark(tmp_path):
    study = small_study(
        tmp_path,
        AT_24H,
        subjects="""
            id,birth,death
            dies_later_that_day,1950-01-01,2020-01-02 20:00
            died_before,1950-01-01,2020-01-02 07:00
            hour_unknown,1950-01-01,2020-01-02
            leaves_at_that_instant,1950-01-01,""",
        visits="""
            id,visit,start,end
            dies_later_that_day,1,2020-01-01 08:00,2020-01-02 20:00
            died_before,2,2020-01-01 08:00,2020-01-02 20:00
            hour_unknown,3,2020-01-01 08:00,2020-01-02 20:00
            leaves_at_that_instant,4,2020-01-01 08:00,2020-01-02 08:00""",
    )
    assert study.times == ["dies_later_that_day 01-02 08:00"]
    assert study.fates() == [(0.5, 1)]


def test_a_start_with_no_hour_counts_from_the_close_of_its_day(tmp_path):
    study = small_study(tmp_path, AT_24H, visits="id,visit,start,end\na,1,2020-01-01,2020-01-03")
    assert study.times == ["a 01-02 23:59"]


def test_a_patient_now_in_hospital_is_scored_up_to_the_end_of_the_data(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: death, landmarks: {after_visit_start: [24h, 48h, 72h]}",
        scoring=True,
        visits="id,visit,start,end\na,never_closed,2017-01-01 08:00,\na,now,2020-01-01 08:00,",
        events="id,visit,code,time\na,now,X,2020-01-01 09:00\na,now,Y,2020-01-03 09:00\na,now,Z,",
    )
    assert study.times == ["a 01-02 08:00", "a 01-03 08:00"]
    assert study.inputs == [[["X"]], [["X"]]]


@pytest.mark.parametrize(
    ("washout", "expected"),
    [(0, ["a 01-05 12:00", "b 01-02 10:00"]), (365, ["a 01-05 12:00"]), (370, [])],
)
def test_a_first_code_is_a_landmark_when_it_is_known_and_after_the_washout(
    tmp_path, washout, expected
):
    study = small_study(
        tmp_path,
        f"outcome: death, landmarks: {{first: {{prefixes: I50}}, washout_days: {washout}}}",
        subjects="id,birth,death\na,1950-01-01,\nb,1950-01-01,",
        visits=STAY + "\na,0,2019-01-01,2019-01-01\nb,2,2020-01-01,2020-01-05",
        # The second code of b follows a long enough washout, but it is not the first.
        events="id,visit,code,time\na,1,I50.1,\nb,2,I50.9,2020-01-02 10:00\nb,,I50.9,2022-01-01",
    )
    assert study.times == expected


def test_a_cohort_table_has_a_ledger_and_earlier_rows_are_only_history(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: death, landmarks: {file: cohort, time: cohort_start_date, where: {number: 1}}",
        subjects="id,birth,death\na,1950-01-01,2020-03-01",
        events="id,visit,code,time\na,v1,X,\na,,THAT_DAY,2020-02-10\na,,LATER,2020-02-11",
        cohort="""
            number,subject_id,cohort_start_date
            1,a,2020-02-10
            1,a,2020-02-10
            2,a,2020-02-12
            1,a,1940-01-01
            1,a,2020-03-02
            1,nobody,2020-02-10""",
    )
    reasons = ("filtered", "unknown_subject", "before_birth", "after_death", "duplicate")
    assert study.counts["ledger"]["landmarks"] == {
        "kept": 1,
        "set_aside": dict.fromkeys(reasons, 1),
    }
    assert (study.fates(), study.inputs) == ([(20, 1)], [[["X"], ["THAT_DAY"]]])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("outcome: death, landmarks: {after_visit_start: 24}", '"24" is no length of time'),
        ("outcome: death, landmarks: {after_visit_start: 99999d}", "limit of 36,525 days"),
        ("outcome: death, landmarks: {first: X, after_visit_start: 1h}", "give one of"),
        ("outcome: death, landmarks: {file: cohort}", "time: name the column"),
        ("outcome: {event: death, until: discharge}", "predictions are made at discharge"),
        ("outcomes: {death: death, b: {any: [deth]}}", 'names "deth".*Did you mean "death"'),
        ("outcomes: {a: {any: b}, b: {any: a}}", "leads back to itself"),
        ("outcomes: {../a: death}", "cannot name an outcome"),
        ("outcome: death, outcomes: {a: death}", "either one `outcome`, or several"),
    ],
)
def test_a_task_that_cannot_be_meant_is_refused_with_its_place(tmp_path, task, message):
    with pytest.raises(UsageError, match=message):
        small_study(tmp_path, task)


def test_a_horizon_has_a_limit(tmp_path):
    with pytest.raises(UsageError, match="horizons_days: the limit is 36,525 days"):
        small_study(tmp_path, "outcome: death", "task.horizons_days=1000000000")


def test_a_later_setting_replaces_the_kind_of_landmark_and_the_outcomes(tmp_path):
    settings = ("task.landmarks={first: X}", "task.outcomes={a: death, b: next_visit}")
    study = small_study(tmp_path, AT_24H, *settings)
    assert (study.task.landmarks.kind, study.task.outcome_names) == ("first", ("a", "b"))


def test_steps_that_would_not_fit_in_memory_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(partition, "MAX_RECORD_ROWS", 2)
    with pytest.raises(UsageError, match=r"needs \d+ steps .* Raise execution.partitions"):
        small_study(tmp_path, "outcome: death, landmarks: {every: 1h}")


@pytest.mark.parametrize("is_input", ["true", "false"])
@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("outcome: death, eligibility: {without_codes: CARRIER}", ["b"]),
        (f"{AT_24H}, eligibility: {{with_codes: CARRIER}}", ["a"]),
        ("outcome: {codes: CARRIER}", ["b"]),
    ],
)
def test_a_trait_counts_as_a_code_that_was_known_from_birth(tmp_path, task, expected, is_input):
    study = small_study(
        tmp_path,
        task,
        f"source.events.genes={{file: genes, code: gene, static: true, input: {is_input}}}",
        subjects="id,birth,death\na,1950-06-15,\nb,1950-06-15,",
        visits=f"{STAY}\nb,2,2020-01-01 08:00,2020-01-05 12:00",
        events="id,visit,code\na,1,X",
        genes="id,gene\na,CARRIER",
    )
    assert study.labels["subject_id"].to_list() == expected


@pytest.mark.slow
@pytest.mark.parametrize(("code", "status"), [("X", "pass"), ("DX//X", "warn")])
def test_an_exclusion_that_matches_no_code_is_a_warning(tmp_path, code, status):
    setting = f"task.eligibility.without_codes={code}"
    assert Study(deliver(tmp_path), setting).checks["excluded_codes_found"][0] == status
