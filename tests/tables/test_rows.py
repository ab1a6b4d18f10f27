"""Which rows are kept, and in which visit."""

import polars as pl
import pytest

from tests.deliveries import MAPPING, deliver, validate
from tests.engine import Study, refusal


@pytest.fixture
def result(tmp_path):
    def of(*overrides, **tables):
        return Study(deliver(tmp_path / "data", **tables), *overrides)

    return of


def test_an_unreadable_death_never_makes_a_survivor(result):
    run = result(subjects="id,birth,death\na,1950-01-01,see chart\na,1950-01-01,")
    assert run.set_aside("subjects") == {"unreadable_time": 1, "subject_set_aside": 1}
    assert run.outcomes == []
    assert run.checks["lost_deaths"][1:] == (1, 1)


def test_lost_deaths_fail_the_run_even_where_faulty_rows_are_rare(tmp_path):
    living = "\n".join(f"s{i},1950-01-01," for i in range(200))
    subjects = f"id,birth,death\na,1950-01-01,2020-02-01\nb,1950-01-01,?\n{living}"
    data = deliver(tmp_path / "data", subjects=subjects)
    message = refusal(data, "validation.max_faulty_share=0.01")
    assert "lost_deaths: 1 of 2" in message
    assert "source.missing_values" in message
    assert "faulty_rows:" not in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dead", "follow_up_ends", "cause"),
    [
        ("b,?,2020-02-01", "2023-12-31", "Every subject who died was set aside"),
        ("b,1950-01-01,2020-02-01", "2000-01-01", "No landmark has any follow-up"),
    ],
)
def test_a_task_without_any_outcome_fails_with_its_cause(tmp_path, dead, follow_up_ends, cause):
    data = deliver(tmp_path / "data", subjects=f"id,birth,death\na,1950-01-01,\n{dead}")
    strict = "validation.thresholds.outcome_found.fail=0"
    message = refusal(data, strict, f"source.follow_up_ends={follow_up_ends}")
    assert cause in message


def test_a_meds_subject_without_a_birth_is_refused_for_that(tmp_path):
    (tmp_path / "meds" / "data").mkdir(parents=True)
    rows = pl.DataFrame(
        {
            "subject_id": [1, 1, 2],
            "time": pl.Series(["1950-01-01", "2020-01-01", "2020-01-01"]).str.to_datetime(),
            "code": ["MEDS_BIRTH", "I10", "I10"],
            "numeric_value": pl.Series([None] * 3, dtype=pl.Float32),
        }
    )
    rows.write_parquet(tmp_path / "meds" / "data" / "0.parquet")
    assert "have no birth" in refusal(tmp_path / "meds")


@pytest.mark.parametrize("broken", ["a,2020-13-45", "a", "a,2020-03-01\na,2020-04-01"])
def test_a_doubtful_row_in_the_death_table_sets_its_subject_aside(result, broken):
    run = result("source.deaths={file: deaths, time: at}", deaths=f"id,at\n{broken}")
    assert run.counts["ledger"]["subjects"]["kept"] == 0
    assert run.checks["lost_deaths"][1:] == (1, 1)


def test_rows_about_one_subject_merge_unless_they_contradict(result):
    run = result(
        subjects="""
        id,birth,death
        a,1950-01-01,
        a,1950-01-01,2020-02-04
        b,1950-01-01,
        b,1951-01-01,
        c,,
        d,1950-01-01,1949-01-01
        ,1950-01-01,"""
    )
    assert run.set_aside("subjects") == {
        "missing_id": 1,
        "conflicting_rows": 2,
        "missing_time": 1,
        "before_birth": 1,
        "duplicate": 1,
    }
    assert run.outcomes == [("a", "2020-01-05", 30, 1)]


def test_a_repeated_admission_row_is_one_visit_and_one_duplicate(result):
    run = result(visits="id,visit,start,end" + "\na,v1,2020-01-01,2020-01-05" * 2)
    assert run.set_aside("visits") == {"duplicate": 1}
    assert run.visit_codes == [["X"]]


def test_a_later_row_can_close_an_open_visit(result):
    run = result(visits="id,visit,start,end\na,v1,2020-01-01,\na,v1,2020-01-01,2020-01-05")
    assert run.set_aside("visits") == {"duplicate": 1}
    assert run.visit_codes == [["X"]]


def test_codes_and_ids_are_text(result):
    run = result(events="id,visit,code\na,v1,042\na,v1,0042\na,v1,42.0\na,v1,42")
    assert run.visit_codes == [["0042", "042", "42", "42.0"]]


def test_placeholder_dates_are_before_birth_and_late_ones_are_after_death(result):
    run = result(
        subjects="id,birth,death\na,1950-01-01,2020-01-05 08:00:00",
        visits="""
        id,visit,start,end
        a,v0,1800-01-01,1800-01-02
        a,v1,2020-01-01,2020-01-05
        a,v2,2020-01-06,2020-01-07""",
        events="id,visit,code,time\na,v1,X,2020-01-05 20:00:00\na,v1,Y,2020-01-06 01:00:00",
    )
    assert run.set_aside("visits") == {"before_birth": 1, "after_death": 1}
    assert run.set_aside("events") == {"after_death": 1}
    assert (run.visit_codes, run.outcomes) == ([["X"]], [])


def test_a_result_known_after_discharge_forms_a_day_visit_that_is_no_landmark(result):
    run = result(
        visits="id,visit,start,end\na,v1,2020-01-01 09:00:00,2020-01-05 12:00:00",
        events="id,visit,code,time\na,v1,X,2020-01-05 12:00:00\na,v1,LATE,2020-01-05 12:00:01",
    )
    assert run.visit_codes == [["X"], ["LATE"]]
    assert run.labels["visit_id"].to_list() == [0]


def test_an_open_visit_withholds_linked_and_unlinked_events(result):
    run = result(
        visits="id,visit,start,end\na,v1,2020-01-01,2020-01-05\na,v2,2020-01-20,",
        events="id,visit,code,time\na,v1,X,\na,v2,Y,\na,,Z,2020-01-21",
    )
    assert run.set_aside("events") == {"open_visit": 2}
    assert run.visit_codes == [["X"]]


def test_an_event_finds_the_long_stay_behind_many_short_ones(result):
    short = "\n".join(f"a,s{d},2020-01-{d:02d},2020-01-{d:02d}" for d in range(4, 28))
    run = result(
        visits=f"id,visit,start,end\na,long,2020-01-01,2020-02-01\n{short}",
        events="id,visit,code,time\na,,X,2020-01-02",
    )
    assert run.visit_codes == [["[EMPTY]"]] * 24 + [["X"]]


def test_events_of_a_filtered_visit_are_filtered_and_no_fault(result):
    run = result(
        "source.visits.where={kind: stay}",
        visits="id,visit,start,end,kind\na,v1,2020-01-01,2020-01-05,stay\na,v2,2020-02-01,2020-02-01,call",
        events="id,visit,code\na,v1,X\na,v2,Y",
    )
    assert run.set_aside("visits") == run.set_aside("events") == {"filtered": 1}


def test_a_table_without_subjects_takes_them_from_its_visits(result):
    run = result("source.events.events.subject_from_visit=true", events="visit,code\nv1,X\nv9,Y")
    assert (run.visit_codes, run.set_aside("events")) == ([["X"]], {"unknown_visit": 1})


def test_a_line_of_side_by_side_codes_is_one_row_of_the_ledger(result):
    run = result(
        "source.events.events={code: '{each}', each: dx*}",
        events="id,visit,dx1,dx2,dx3\na,v1,A,,B\na,v1,,C,A\na,v1,,B,\na,v1,,,",
    )
    assert run.counts["ledger"]["events"] == {
        "kept": 2,
        "set_aside": {"no_code": 1, "duplicate": 1},
    }
    assert run.visit_codes == [["A", "B", "C"]]


def test_codes_can_lose_their_dots_and_roll_up(result):
    run = result(
        "source.events.events={code: 'DX//{code}', strip_dots: true, prefix_length: 4}",
        events="id,visit,code\na,v1,250.01\na,v1,250.02\na,v1,E11.9",
    )
    assert run.visit_codes == [["DX//2500", "DX//E119"]]


def test_a_crosswalk_replaces_codes_and_reports_its_coverage(result):
    run = result(
        "source.events.events={code: 'DX//{code}', crosswalk: walk.csv}",
        walk="from,to\n0010,A00\n0010,A01\nDX//250,GROUP//diabetes",
        events="id,visit,code\na,v1,0010\na,v1,250\na,v1,10",
    )
    assert run.visit_codes == [["DX//10", "DX//A00", "DX//A01", "GROUP//diabetes"]]
    assert run.checks["crosswalk_coverage:events"] == ("warn", 1, 3)
    assert run.counts["ledger"]["events"]["kept"] == 3


@pytest.mark.slow
def test_stored_tokens_have_descriptions_and_subjects_from_other_partitions_visits(tmp_path):
    names = "c,name\nX,An example\nY,Unused"
    run = validate(
        deliver(tmp_path / "data", names=names, events="visit,code\nv1,X\nv9,Y"),
        tmp_path / "out",
        "source.events.events.descriptions={file: names, code: c, text: name}",
        "source.events.events.subject_from_visit=true",
        "execution.partitions=3",
    )
    assert run.tokens()["code", "description"].rows() == [("X", "An example")]
    assert run.summary["ledger"]["events"] == {
        "read": 2,
        "kept": 1,
        "set_aside": {"unknown_visit": 1},
    }


def test_a_code_spelled_like_a_special_token_is_unknown(result):
    run = result(events="id,visit,code\na,v1,[PAD]")
    assert run.tokens["code_id"].to_list() == [1]


def test_bins_and_vocabulary_are_fitted_on_train_alone(result):
    ids = [f"t{i}" for i in range(10)] + ["z"]
    run = result(
        "source.splits={file: splits}",
        "vocabulary.value_bins=2",
        splits="id,split\nz,test\n" + "\n".join(f"{i},train" for i in ids[:-1]),
        subjects="id,birth,death\n" + "\n".join(f"{i},1950-01-01," for i in ids),
        visits="id,visit,start,end\n" + "\n".join(f"{i},1,2020-01-01,2020-01-05" for i in ids),
        events="id,visit,code,value,time\nz,1,K,-5,2020-01-02\nz,1,K,5,2020-01-03\nz,1,NEW,,\n"
        + "\n".join(f"{i},1,K,{n}," for n, i in enumerate(ids[:-1])),
    )
    # The last value of a visit counts, and 5 lies above the median of 0 to 9.
    assert run.visit_codes == [["K//Q1"]] * 5 + [["K//Q2"]] * 5 + [["K//Q2", "NEW"]]
    assert run.tokens.filter(pl.col("code") == "NEW")["code_id"].item() == 1
    assert run.checks["unknown_codes"][1:] == (1, 2)
    assert run.labels["split"].to_list() == ["train"] * 10 + ["held_out"]


def test_order_within_a_visit_is_by_block_then_code(result):
    mapping = MAPPING.replace("  events:\n", "  events:\n    first: {file: first, code: code}\n")
    run = result(
        mapping=mapping,
        first="id,visit,code\na,v1,Z\na,v1,X",
        events="id,visit,code\na,v1,X\na,v1,A",
    )
    assert run.visit_codes == [["X", "Z", "A"]]
    assert run.set_aside("events") == {"duplicate": 1}


@pytest.mark.parametrize(("is_date", "codes"), [("false", [["[EMPTY]"], ["X"]]), ("true", [["X"]])])
def test_midnight_among_other_times_is_a_date_only_if_the_mapping_says_so(result, is_date, codes):
    run = result(
        f"source.visits.end={{column: end, midnight_is_date: {is_date}}}",
        visits="""id,visit,start,end
        a,v0,2019-01-01,2019-01-05 09:00:00
        a,v1,2020-01-01,2020-01-05 00:00:00""",
        events="id,visit,code,time\na,v1,X,2020-01-05 10:00:00",
    )
    assert run.visit_codes[1:] == codes


def test_a_far_placeholder_is_no_death_and_no_end(result):
    run = result(
        subjects="id,birth,death\na,1950-01-01,9999-12-31",
        visits="""
        id,visit,start,end
        a,v1,2020-01-01,2020-01-05
        a,v2,2020-02-01,9999-12-31 00:00:00
        a,v3,9999-12-31T23:00:00-05:00,""",
    )
    assert run.counts["deaths"] == 0
    assert run.set_aside("visits") == {"unreadable_time": 1, "open_visit": 1}


@pytest.mark.parametrize(
    ("row", "expected", "lost"),
    [("call,2020-01-10", [("a", "2020-01-05", 5, 1)], 0), ("stay,2020-01-10,extra", [], 1)],
)
def test_a_death_in_a_filtered_or_malformed_visit_makes_no_survivor(result, row, expected, lost):
    first = "id,visit,start,end,kind,died\na,v1,2020-01-01,2020-01-05,stay,"
    run = result(
        "source.visits={death: died, where: {kind: stay}}",
        visits=f"{first}\na,v2,2020-01-10,2020-01-10,{row}",
    )
    assert run.outcomes == expected
    assert run.checks["lost_deaths"][1:] == (lost, 1)


def test_two_tables_that_disagree_on_a_death_set_the_subject_aside(result):
    run = result(
        "source.deaths={file: deaths, time: at}",
        subjects="id,birth,death\na,1950-01-01,2020-02-01",
        deaths="id,at\na,2023-02-01",
    )
    assert run.set_aside("subjects") == {"conflicting_rows": 1}


def test_a_cohort_filter_holds_when_codes_come_from_the_subjects_file_too(result):
    run = result(
        "source.subjects.where={consent: y}",
        "source.events.own={file: subjects, code: consent, time: birth}",
        subjects="id,birth,death,consent\na,1950-01-01,,n\nb,1950-01-01,,y",
    )
    assert run.set_aside("visits") == run.set_aside("own") == {"filtered": 1}
