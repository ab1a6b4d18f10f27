"""Where a delivery ends, and which of its feeds have stopped before that."""

from dataclasses import replace
from datetime import date, datetime, timedelta

import polars as pl
import pytest

from ehrpipe.cohort.partition import partition_tables
from ehrpipe.cohort.worklist import Shortlist, end_of_delivery, find_end
from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.settings import ValidationSettings
from ehrpipe.validation.checks import limits
from ehrpipe.validation.feeds import count_feeds, feed_measures
from tests.deliveries import MAPPING, deliver
from tests.engine import ingested, planned

END = datetime(2020, 12, 31)
DAILY, WEEKDAYS = list(range(-200, 1)), [day for day in range(-200, 1) if day % 7 not in (1, 2)]


@pytest.mark.parametrize(
    ("days", "later", "end"),
    [
        (DAILY, {"typo": [71]}, 0),
        (DAILY, {"typo": [6]}, 0),
        (DAILY, {"a whole stay": range(40, 60)}, 0),
        (DAILY, {"a": [30], "b": [365], "c": [900], "d": [901]}, 0),
        (DAILY, {f"booked {n}": [50_000 + n] for n in range(30)}, 0),
        (DAILY, {"after a quiet day": [2]}, 2),
        (DAILY, {f"after an outage {n}": [20] for n in range(10)}, 20),
        (WEEKDAYS, {"after a long weekend": [5]}, 5),
        ([-2, -1, 0], {"one of a few": [60]}, 60),
        ([day + 50_000 for day in DAILY], {"shifted furthest": [50_200]}, 50_200),
    ],
)
def test_data_ends_before_the_rows_of_a_few_that_follow_a_silence(days, later, end):
    dated = {f"s{day}": [day] for day in days} | later
    rows = [(name, END + timedelta(day)) for name, own in dated.items() for day in own]
    found = find_end(pl.DataFrame(rows, ["subject_id", "time"], orient="row"))
    assert (found.time, found.strays) == (END + timedelta(end), 0 if end else len(later))


BLOCKS = """
    labs: {file: labs, code: code, time: time}
    hospice: {file: hospice, code: "CARE//{code}", time: time, input: false, optional: true}
  follow_up_ends"""


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    """Two years with a discharge a day. A third die within ten days, and others in the stay."""
    lines = {
        "subjects": ["id,birth,death"],
        "visits": ["id,visit,start,end"],
        "events": ["id,visit,code"],
        "labs": ["id,visit,code,time"],
        "hospice": ["id,code,time"],
    }
    for n in range(730):
        day = (END - timedelta(n)).date()
        death = day if n % 6 == 1 else day + timedelta(9) if n % 3 == 0 and n > 8 else ""
        lines["subjects"].append(f"s{n},1950-01-01,{death}")
        lines["visits"].append(f"s{n},v{n},{day - timedelta(2)},{day}")
        lines["events"] += [f"s{n},v{n},{code}" for code in ("DX//a", "RX//b")]
        lines["labs"].append(f"s{n},v{n},K,{day - timedelta(1)}")
        lines["hospice"] += [f"s{n},HOSPICE,{day}"] * (n % 2)
    texts = {name: "\n".join(rows) for name, rows in lines.items()}
    mapping = MAPPING.replace("\n  follow_up_ends", BLOCKS)
    data = deliver(tmp_path_factory.mktemp("feeds"), mapping, **texts)
    config = planned(data).config
    return config, partition_tables(ingested(data))


def judged(config, tables, trained_on=None, blocks=("events", "labs", "hospice"), **asked):
    """The checks that would fail. With no `trained_on`, the model is of format 2."""
    end = end_of_delivery([tables])
    as_of, shortlist = asked.get("as_of", end.time), None
    if asked.get("worklist", True):
        day = asked.get("day", as_of.date())
        shortlist = Shortlist(as_of, 0, 30, "as_of" not in asked, end, day, 7)
    source, task, delivered = config.source, config.task, asked.get("delivered", blocks)
    usual = trained_on and count_feeds([trained_on], blocks, None).seen_by(task).profile(source)
    feeds = count_feeds([tables], delivered, shortlist and shortlist.cut).seen_by(task)
    measures = feed_measures(feeds, usual, source, task, shortlist, needs_outcomes=False)
    return {m.name for m in measures if m.failed > m.total * limits(m, ValidationSettings())[1]}


AGE = (END - pl.col("known_at")).dt.total_days()
DAYS_DEAD = (END - pl.col("death")).dt.total_days()
DIED_IN_STAY = pl.col("subject_id").str.slice(1).cast(pl.Int32) % 6 == 1


def with_labs(tables, kept):
    return replace(tables, events=tables.events.filter((pl.col("block") != 1) | kept))


def with_deaths(tables, kept):
    return replace(tables, subjects=tables.subjects.with_columns(pl.when(kept).then("death")))


@pytest.mark.parametrize("is_old_model", [False, True])
@pytest.mark.parametrize(
    ("change", "kept", "failing"),
    [
        (with_labs, True, set()),
        (with_labs, AGE > 5, set()),
        (with_labs, AGE > 14, {"feed_running:labs"}),
        (with_labs, (AGE > 46) | (AGE == 3), {"feed_running:labs"}),
        (with_labs, (AGE > 40) & (AGE % 60 < 20), set()),  # it comes in batches
        (with_labs, (AGE > 200) | (AGE < 100), set()),  # it stopped, and runs again
        (with_deaths, False, {"deaths_delivered"}),
        (with_deaths, DAYS_DEAD > 30, {"deaths_delivered"}),
        (with_deaths, (DAYS_DEAD > 45) | DIED_IN_STAY, {"deaths_delivered"}),
        (with_deaths, DAYS_DEAD > 5, set()),
    ],
)
def test_a_worklist_fails_where_a_feed_has_stopped(hospital, change, kept, failing, is_old_model):
    config, sound = hospital
    assert judged(config, change(sound, kept), None if is_old_model else sound) == failing


def test_deaths_on_the_wards_do_not_stand_in_for_those_of_a_registry(hospital):
    config, sound = hospital
    on_wards = with_deaths(sound, DIED_IN_STAY)
    assert judged(config, on_wards, sound) == {"deaths_delivered"}
    assert judged(config, on_wards, on_wards) == set()


def test_a_model_that_was_trained_without_deaths_needs_none(hospital):
    living = with_deaths(hospital[1], False)
    assert judged(hospital[0], living, living) == set()


@pytest.mark.parametrize(
    ("silent_days", "is_retrained", "worklist", "fails"),
    [
        (46, False, False, True),
        (46, True, False, False),
        (46, True, True, True),
        (400, False, True, True),
        (400, True, True, False),
    ],
)
def test_retraining_excuses_a_stopped_table_but_in_a_list_only_after_a_year(
    hospital, silent_days, is_retrained, worklist, fails
):
    config, sound = hospital
    late = with_labs(sound, silent_days < AGE)
    assert bool(judged(config, late, late if is_retrained else sound, worklist=worklist)) == fails


def test_a_feed_that_stops_after_the_lists_time_does_not_matter(hospital):
    config, sound = hospital
    assert judged(config, with_labs(sound, AGE > 46), sound, as_of=END - timedelta(50)) == set()


def test_where_one_table_holds_everything_each_family_of_codes_is_a_feed(hospital):
    config, sound = hospital
    one = replace(sound, events=sound.events.filter(block=0), withheld=sound.withheld.clear())
    late = replace(one, events=one.events.filter((pl.col("code") != "RX//b") | (AGE > 46)))
    assert judged(config, late, one, blocks=("events",)) == {"feed_running:events"}


@pytest.mark.parametrize(
    ("without", "worklist", "fails"),
    [("CARE//HOSPICE", False, True), ("DX//z", False, False), ("DX//z", True, True)],
)
def test_a_table_that_is_no_input_is_needed_where_it_decides_who_is_scored(
    hospital, without, worklist, fails
):
    config, sound = hospital
    rules = replace(config.task.eligibility, without_codes=(CodeSet((without,)),))
    config = replace(config, task=replace(config.task, eligibility=rules))
    lacking = replace(sound, withheld=sound.withheld.clear())
    for trained_on in (sound, None):
        found = judged(config, lacking, trained_on, delivered=("events", "labs"), worklist=worklist)
        assert found == ({"training_table:hospice"} if fails else set())


@pytest.mark.parametrize(
    ("asked", "fails"),
    [
        ({"day": date(2021, 1, 7)}, False),
        ({"day": date(2021, 1, 8)}, True),
        ({"as_of": datetime(2021, 1, 3)}, False),
        ({"as_of": datetime(2021, 2, 1)}, True),
        ({"as_of": datetime(2020, 6, 1), "day": date(2020, 12, 31)}, True),
    ],
)
def test_a_list_fails_where_its_data_is_far_older_than_its_name_or_time(hospital, asked, fails):
    assert judged(*hospital, **asked) == ({"worklist_current"} if fails else set())
