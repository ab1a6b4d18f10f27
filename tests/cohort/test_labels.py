from dataclasses import replace

import polars as pl
import pytest

from ehrpipe.config.settings import SplitSettings
from ehrpipe.errors import UsageError
from ehrpipe.tables.splits import hash_splits
from tests.deliveries import MAPPING, deliver
from tests.engine import Study, chain, refusal

STRICT = MAPPING.replace("  thresholds", "  # thresholds")
VISITS = """
    id,visit,start,end,kind
    a,1,2020-01-01,2020-01-05,ward
    a,2,2020-01-10,2020-01-10,clinic
    a,3,2020-01-20,2020-01-25,ward
    a,4,2020-03-01,2020-03-05,ward"""
EVENTS = "id,visit,code\na,1,DX//E11\na,2,DX//I10\na,3,DX//I50.1\na,4,DX//I50.9"


@pytest.fixture
def labelled(tmp_path):
    def of(task, *overrides, **tables):
        data = deliver(tmp_path / "data", **{"visits": VISITS, "events": EVENTS} | tables)
        if ":" in task:
            (tmp_path / "task.yaml").write_text(task)
            task = str(tmp_path / "task.yaml")
        return Study(data, *overrides, task=task)

    return of


def days_and_events(run):
    return [row[2:] for row in run.outcomes]


def test_death_on_the_day_of_discharge_is_not_a_landmark(labelled):
    run = labelled("mortality", subjects="id,birth,death\na,1950-01-01,2020-03-05 23:00:00")
    assert days_and_events(run) == [(60, 1), (55, 1), (40, 1)]


def test_the_last_visit_is_censored_and_not_dropped(labelled):
    run = labelled("readmission", "source.follow_up_ends=2020-03-05")
    assert days_and_events(run) == [(5, 1), (10, 1), (30, 0), (0, 0)]


def test_a_task_can_name_the_kinds_of_visit_that_count(labelled):
    task = "outcome: {event: next_visit, visit_kinds: Ward}\nhorizons_days: 30"
    run = labelled(task + "\neligibility: {visit_kinds: ward}")
    assert days_and_events(run) == [(15, 1), (30, 0), (30, 0)]


def test_a_same_day_transfer_is_no_readmission_and_an_open_visit_is_one(labelled):
    visits = (
        "id,visit,start,end\na,1,2020-01-01,2020-01-05\na,2,2020-01-05,2020-01-09\na,3,2020-01-12,"
    )
    run = labelled("readmission", visits=visits)
    assert run.outcomes == [("a", "2020-01-09", 3, 1)]


def test_an_outcome_at_the_landmark_is_never_also_an_input(labelled):
    run = labelled("outcome: {prefixes: DX//I50}\nhorizons_days: [30]")
    assert run.outcomes == [("a", "2020-01-05", 20, 1), ("a", "2020-01-10", 15, 1)]
    before, last = run.facts["attrition"][-2:]
    assert last["rule"] == "outcome has not yet occurred"
    assert (before["landmarks"], last["landmarks"]) == (4, 2)


def test_an_outcome_wins_a_tie_with_death(labelled):
    subjects = "id,birth,death\na,1950-01-01,2020-01-25"
    assert days_and_events(labelled("outcome: {codes: DX//I50.1}", subjects=subjects)) == [
        (20, 1),
        (15, 1),
    ]
    assert days_and_events(labelled("outcome: {codes: DX//I50.9}", subjects=subjects)) == [
        (20, 2),
        (15, 2),
    ]


@pytest.mark.parametrize("listing", ["code,name\nDX//I50.9,failure\n", "DX//I50.9\nDX//none\n"])
def test_an_outcome_can_be_a_code_list(labelled, tmp_path, listing):
    (tmp_path / "list.csv").write_text(listing)
    assert days_and_events(labelled("outcome: {code_list: list.csv}")) == [
        (60, 1),
        (55, 1),
        (40, 1),
    ]


def test_an_outcome_with_its_own_time_counts_while_its_visit_is_open(labelled):
    run = labelled(
        "outcome: {codes: HF}",
        visits="id,visit,start,end\na,1,2020-01-01,2020-01-05\na,2,2020-02-01,",
        events="id,visit,code,time\na,2,HF,2020-02-03",
    )
    assert days_and_events(run) == [(29, 1)]
    assert "HF" not in run.tokens["code"]


def test_a_faulty_row_cannot_move_the_inferred_end_of_follow_up(labelled):
    visits = VISITS + "\n    nobody,9,2091-01-01,2091-01-02,ward"
    run = labelled("mortality", "source.follow_up_ends=end_of_data", visits=visits)
    assert days_and_events(run) == [(56, 0), (51, 0), (36, 0), (0, 0)]


def test_a_gap_removes_landmarks_whose_outcome_falls_in_it(labelled):
    run = labelled("outcome: {prefixes: DX//I50}\ngap_days: 15")
    assert run.outcomes == [("a", "2020-01-05", 20, 1)]


@pytest.mark.parametrize(
    ("rule", "visit_ids"),
    [
        ("nth_visit: 2", [1]),
        ("from_visit: 3", [2, 3]),
        ("min_age: 70", [2, 3]),
        ("max_age: 69", [0, 1]),
        ("with_codes: DX//I10", [1, 2, 3]),
        ("without_codes: {prefixes: DX//I5}", [0, 1]),
    ],
)
def test_eligibility_sees_the_past_alone(labelled, rule, visit_ids):
    task = f"outcome: death\neligibility:\n  {rule}"
    run = labelled(task, subjects="id,birth,death\na,1950-01-20,")
    assert run.labels["visit_id"].to_list() == visit_ids
    assert [step["landmarks"] for step in run.facts["attrition"][-2:]] == [4, len(visit_ids)]


def test_follow_up_can_be_a_column(labelled):
    subjects = "id,birth,death,seen\na,1950-01-01,,2020-01-25"
    run = labelled("mortality", "source.follow_up_ends=seen", subjects=subjects)
    assert days_and_events(run) == [(20, 0), (15, 0), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [("censor", [(7, 0), (2, 0), (0, 0), (5, 0)]), ("count", [(87, 1), (82, 1), (67, 1), (27, 1)])],
)
def test_follow_up_ends_with_the_period_that_holds_the_landmark(labelled, choice, expected):
    run = labelled(
        "mortality",
        "source.follow_up_ends={periods: {file: periods, start: from, end: to}}",
        f"source.deaths_after_follow_up={choice}",
        subjects="id,birth,death\na,1950-01-01,2020-04-01",
        periods="id,from,to\na,2019-01-01,2020-01-12\na,2020-02-01,2020-03-10",
    )
    assert days_and_events(run) == expected
    assert run.checks["deaths_after_follow_up"] == ("warn", 1, 1)
    assert run.checks["landmarks_without_follow_up"] == ("warn", 1, 4)


def test_default_horizons_are_cut_to_the_follow_up_and_stated_ones_are_refused(labelled):
    short = "source.follow_up_ends={days_after_landmark: 90}"
    assert labelled("mortality", short).task.horizons_days == (30, 90)
    with pytest.raises(UsageError, match="365 days is more than the 90"):
        labelled("outcome: death\nhorizons_days: 365", short)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            ["task.outcome={codes: I50}"],
            'matches no code. Write codes whole, as they are in the tokens, such as "DX//E11"',
        ),
        (["task=readmission", "task.eligibility.min_age=99"], 'after the rule "aged 99 or more"'),
        ([], "No death is recorded"),
    ],
)
def test_a_task_with_nothing_to_learn_is_refused(tmp_path, overrides, expected):
    data = deliver(tmp_path / "data", STRICT, visits=VISITS, events=EVENTS)
    assert expected in refusal(data, *overrides)


def test_tokens_are_built_with_no_sight_of_the_label(simulated):
    steps, other = (chain(simulated, task=task) for task in ("mortality", "readmission"))
    assert other.tokens.frames["tokens"].equals(steps.tokens.frames["tokens"])
    blind = chain(simulated)
    vars(blind)["labels"] = replace(steps.labels, frames={})  # reading any label would now fail
    assert blind.tokens.frames["tokens"].equals(steps.tokens.frames["tokens"])


def test_splits_follow_from_the_id_and_the_seed_alone():
    settings = SplitSettings()
    # Recorded: a release that changed these would move subjects between splits.
    ids = pl.int_range(20_000, eager=True).cast(pl.String)
    splits = hash_splits(ids, settings)
    assert " ".join(splits.head(12).str.head(2)) == "tu he tu tr tr tr tu tr tr tr tr tr"
    assert dict(splits.value_counts(normalize=True).rows()) == pytest.approx(
        {"train": 0.7, "tuning": 0.15, "held_out": 0.15}, abs=0.01
    )
    assert (splits != hash_splits(ids, SplitSettings(seed=1))).head(9).any()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [("a,other", "line 2: the split is not"), ("a,train\na,test", "in two splits")],
)
def test_a_faulty_splits_file_is_refused_by_line(labelled, rows, expected):
    with pytest.raises(UsageError, match=expected):
        labelled("mortality", "source.splits={file: splits}", splits=f"id,split\n{rows}")
