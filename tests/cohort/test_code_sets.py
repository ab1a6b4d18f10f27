"""Sets of codes as researchers hold them."""

import pytest

from ehrpipe import api
from ehrpipe.config.convert import from_tree, to_tree
from ehrpipe.config.task import Task
from ehrpipe.errors import UsageError
from ehrpipe.validation.task_codes import count_matches
from tests.deliveries import LINEAR, deliver, hospital, run
from tests.engine import refusal, small_study

BLOCK = "source.events.events"
ICD = f"{BLOCK}.ancestors=icd"
TREE = f"{BLOCK}.ancestors={{file: tree}}"
MIXED = (f"{BLOCK}.code=DX//{{system}}//{{code}}", ICD)


def events(*rows):
    return "\n".join(["id,code,time,system", *(f"a,{row},ICD10" for row in rows)])


@pytest.mark.parametrize(
    ("entries", "code", "settings", "matches"),
    [
        ("codes: I50.9", "I509", (), True),
        ("codes: i509", "I50.9", (), True),
        ("codes: I50", "I50.23", (), True),
        ("codes: I50.2", "I50", (), False),
        ("codes: C07", "C07AB02", (), True),
        ("codes: 428.x", "42821", (ICD,), True),
        ("codes: 428.10", "4281", (ICD,), False),
        ("codes: C00-C97", "C3490", (), True),
        ("codes: 140-208", "1629", (ICD,), True),
        ("codes: 2160-0", "2160-0", (), True),
        ("codes: [I50, .]", "C3490", (), False),
        ("codes: C34%", "C3490", (), True),
        ("codes: E11.-", "E119", (), True),
        ("codes: I48x", "I480", (), True),
        ("codes: 5091", "50912", (), False),
        ("prefixes: 5091", "50912", (), True),
        ("codes: I509", "I509", (f"{BLOCK}.prefix_length=3",), True),
        ("codes: I50", "I509", MIXED, True),
        ("codes: DX//ICD10//I50", "I509", MIXED, True),
        ("codes: DX//ICD9//I50", "I509", MIXED, False),
        ("codes: D", "I509", MIXED, False),
        ("ranges: 140-208", "1400", (ICD,), True),
        ("ranges: 140.x-208.x", "208.91", (ICD,), True),
        ("ranges: 140-208", "2090", (ICD,), False),
        ("ranges: 140-208", "V1046", (ICD,), False),
        ("ranges: 425.4-425.9", "4251", (ICD,), False),
        ("ranges: 140-208", "1500001", (), False),
        ("ranges: 99201-99215", "99213", (), True),
        ("codes: 1", "300", (TREE,), True),
        ("codes: 1", "300", (TREE, f"{BLOCK}.input=false"), True),
        ("codes: 300", "20", (TREE,), False),
        ("codes: 2", "20", (TREE,), False),
    ],
)
def test_with_a_block_an_entry_covers_the_codes_below_it(
    tmp_path, entries, code, settings, matches
):
    tables = {"events": events(f"{code},2020-01-15"), "tree": "code,ancestor\n300,20\n20,1"}
    study = small_study(tmp_path, f"outcome: {{block: events, {entries}}}", *settings, **tables)
    assert study.fates() == [(10, 1) if matches else (30, 0)]


def test_a_code_of_another_block_does_not_count(tmp_path):
    other = "source.events.procedures={file: done, code: code, time: time}"
    done = events("4280,2020-01-15")
    for block, fate in (("events", (30, 0)), ("procedures", (10, 1))):
        study = small_study(
            tmp_path, f"outcome: {{block: {block}, codes: 428.0}}", other, done=done
        )
        assert study.fates() == [fate]


def test_any_column_of_a_list_is_read_and_each_entry_is_counted(tmp_path):
    listing = "Heart failure;;\nICD9;ICD 10;Text\n428;I50;Failure\n;I11.0;Hypertensive\n402;;Old"
    study = small_study(
        tmp_path,
        "outcome: {name: failure, code_list: {file: hf.csv, column: icd 10, block: events}}",
        hf=listing,
        events=events("I50.9,2020-01-15", "I50.1,2020-01-16"),
    )
    assert study.fates() == [(10, 1)]
    entries = [{"entry": "I11.0", "subjects": 0}, {"entry": "I50", "subjects": 1}]
    assert count_matches(study.chain.task, [study.chain.ingested]) == [
        {"place": "task.outcome", "name": "failure", "entries": entries}
    ]
    assert study.checks["listed_codes_found"][1:] == (1, 2)
    stored = to_tree(study.chain.task)
    assert "I50.9" not in str(stored) and from_tree(Task, stored, str) == study.task


@pytest.mark.parametrize(
    ("rule", "day"),
    [
        ("at_least: 2", 8),
        ("at_least: 3", 20),
        ("at_least: 2, apart_days: 15", 20),
        ("at_least: 2, apart_days: 16", None),
        ("at_least: 2, within_days: 3", 8),
        ("at_least: 3, within_days: 14", None),
    ],
)
def test_a_rule_that_needs_several_codes_is_met_at_the_last(tmp_path, rule, day):
    rows = events("X,2020-01-10", "Y,2020-01-10", "X,2020-01-13", "X,2020-01-25")
    codes = f"{{codes: [X, Y], {rule}}}"
    outcome = small_study(tmp_path, f"outcome: {codes}", events=rows)
    assert outcome.fates() == [(day, 1) if day else (30, 0)]
    first = small_study(tmp_path, f"outcome: death, landmarks: {{first: {codes}}}", events=rows)
    assert first.times == ([f"a 01-{5 + day} 23:59"] if day else [])


@pytest.mark.parametrize(
    ("time", "kept"), [("2019-01-04", 1), ("2019-01-05", 0), ("2020-01-06", 1)]
)
def test_a_look_back_holds_its_first_day_and_nothing_after_the_landmark(tmp_path, time, kept):
    rules = "{without_codes: {codes: C, within_days: 365}}"
    study = small_study(
        tmp_path, f"outcome: death, eligibility: {rules}", events=events(f"C,{time}")
    )
    assert len(study.times) == kept


def test_a_list_of_codes_is_one_set_and_each_of_a_list_of_sets_is_a_step(tmp_path):
    def steps(sets):
        study = small_study(tmp_path, f"outcome: death, eligibility: {{with_codes: {sets}}}")
        return [(step["rule"], step["subjects"]) for step in study.facts["attrition"][3:]]

    assert steps("[X, Y]") == [("has had X, Y", 1)]
    assert steps("[{name: a cough, codes: X}, {name: a fever, codes: Y, within_days: 7}]") == [
        ("has had a cough", 1),
        ("has had a fever in the last 7 days", 0),
    ]


@pytest.mark.parametrize(("since", "kept"), [("null", 0), ("2019-01-05", 1), ("2019-01-06", 0)])
def test_a_washout_counts_from_the_stated_start_of_observation(tmp_path, since, kept):
    task = "outcome: death, landmarks: {washout_days: 365}"
    assert len(small_study(tmp_path, task, f"source.observed_from={since}").times) == kept


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (
            "code_list: {file: hf.csv, column: icd}",
            'hf.csv has no column "icd". Did you mean "icd9"',
        ),
        ("code_list: {file: hf.csv, column: note}", 'the column "note" of hf.csv is empty'),
        ("block: events, ranges: 208-140", 'outcome.ranges: "208-140" runs backwards'),
        ("block: events, ranges: 140", "is no range"),
        ("ranges: 140-208", "needs `block`"),
        ("block: event, codes: X", 'no block "event". Did you mean "events"'),
        ("block: events, codes: 42", "leading zeros"),
        ("block: events, ranges: 42-44", "leading zeros"),
        ("block: events, codes: 208-140", "runs backwards"),
        ("codes: X, at_least: 2, within_days: 12m", "could be months or minutes"),
        ("block: again, codes: X", "is a repeat, and would be missed"),
        ("codes: X, apart_days: 3", "applies only with `at_least`"),
        ("codes: X, at_least: 3, apart_days: 30, within_days: 59", "too short for 3 codes"),
        ("event: death, at_least: 2", "give `codes`"),
    ],
)
def test_a_set_that_cannot_be_meant_is_refused(tmp_path, codes, message):
    again = "source.events.again={file: events, code: code}"
    with pytest.raises(UsageError, match=message):
        small_study(tmp_path, f"outcome: {{{codes}}}", ICD, again, hf="icd9,note\n428,")


def test_a_category_of_a_block_with_no_known_system_fails_the_run(tmp_path):
    data = deliver(tmp_path, events=events("4280,2020-01-15"))
    assert '"428" and the data "4280"' in refusal(data, "task.outcome={block: events, codes: 428}")


@pytest.mark.slow
def test_a_model_scores_by_its_list_and_the_new_deliverys_descendants(tmp_path):
    data, listing = hospital(tmp_path / "data", 400), tmp_path / "list.csv"
    listing.write_text("concept\nUNWELL\n")
    (data / "tree.csv").write_text("code,ancestor\nSICK,UNWELL\n")
    codes = f"{{code_list: {{file: {listing}, column: concept, block: events}}}}"
    trained = run(
        "run", data, tmp_path / "out", TREE, f"task.eligibility.with_codes={codes}", *LINEAR
    )
    sick = (data / "events.csv").read_text().count("SICK")
    assert trained.summary["code_sets"][0]["entries"] == [{"entry": "UNWELL", "subjects": sick}]

    again = (TREE, f"task.eligibility.with_codes={codes}", *LINEAR, "splits.tuning=0.2")
    assert run("run", data, tmp_path / "out", *again).summary["status"] == "passed"

    listing.unlink()
    assert len(api.predict(data, tmp_path / "out")) == sick
    (data / "tree.csv").unlink()
    with pytest.raises(UsageError, match="lacks the table of ancestors"):
        api.predict(data, tmp_path / "out")
