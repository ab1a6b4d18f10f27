"""Rises and falls of a result, as outcomes and as what starts a study."""

import csv
import gzip
from collections import defaultdict
from datetime import datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.graphs.memory import Chain
from ehrpipe.tensors.labels import OCCURRED
from tests.deliveries import ROOT
from tests.engine import small_study

ADMITTED, HOUR = datetime(2020, 1, 1, 8), timedelta(hours=1)
STAY = f"id,visit,start,end\na,1,{ADMITTED},2020-01-20 08:00"
BY = "rises_by: 0.3, within_days: 48h"
TIMES = "rises_times: 1.5, within_days: 7"
FALLS = "falls_by: 2, within_days: 1"


@pytest.mark.parametrize(
    ("test", "results", "hour"),
    [
        (BY, {0: "1.0", 48: "1.3"}, 48),  # exactly so much, in exactly that time
        (BY, {0: "1.0", 49: "1.3"}, None),
        (BY, {0: "1.0", 24: "1.29"}, None),
        (BY, {0: "1.4", 10: "1.0", 20: "1.2", 30: "1.3"}, 30),  # from the lowest
        (BY, {0: "1.3", 24: "1.0"}, None),
        (BY, {0: "<1.0", 24: ">1.3"}, 24),
        (BY, {0: ">1.0", 24: "1.5"}, None),  # the first may have been 1.5 too
        (BY, {0: "1.0", 24: "<1.5"}, None),
        (BY, {0: "1.0 mg/dL", 24: "88 umol/L"}, None),
        (BY, {0: "1.0 mg/dL", 12: "88 umol/L", 24: "1.3 MG/DL"}, 24),
        (f"{BY}, unit: mg/dL", {0: "1.0", 12: "88 umol/L", 24: "1.3 mg/dL"}, 24),
        (f"{BY}, above: 4", {0: "3.0", 12: "3.5", 24: "4.1"}, 24),
        (TIMES, {0: "1.1", 168: "1.65"}, 168),
        (TIMES, {0: "0", 24: "0.5"}, None),
        (FALLS, {0: "9.5", 6: "10.1", 12: "8.1"}, 12),  # from the highest
        (FALLS, {0: "<12", 12: "8"}, None),
    ],
)
def test_a_change_counts_from_the_furthest_result_within_its_time(tmp_path, test, results, hour):
    rows = [
        "a,1,K,{},{},{}".format(ADMITTED + at * HOUR, *result.partition(" ")[::2])
        for at, result in results.items()
    ]
    study = small_study(
        tmp_path,
        f"outcome: death, landmarks: {{first: {{codes: K, {test}}}}}",
        visits=STAY,
        events="\n".join(["id,visit,code,time,value,unit", *rows]),
    )
    assert study.labels["prediction_time"].to_list() == ([ADMITTED + hour * HOUR] if hour else [])


def test_a_rise_is_known_only_once_both_of_its_results_are(tmp_path):
    events = """
        id,visit,code,sampled,reported,value
        a,1,K,2020-01-01 09:00,,1.0
        a,1,K,2020-01-02 09:00,2020-01-02 10:00,1.5"""
    study = small_study(
        tmp_path,
        f"""landmarks: {{every: 1d}}, outcome: death,
            eligibility: {{with_codes: {{codes: K, {BY}}}}}""",
        "source.events.events.time={column: [reported, sampled], sampled: sampled, delay: 48h}",
        visits=STAY,
        events=events,
    )
    assert study.times[0] == "a 01-04 08:00"


def _rows(folder, table):
    with gzip.open(folder / "hosp" / f"{table}.csv.gz", "rt") as lines:
        yield from csv.DictReader(lines)


def _plain_injuries(folder):
    """By stay, the time of its first injury, if that follows its first landmark."""
    results = defaultdict(list)
    for row in _rows(folder, "labevents"):
        if row["itemid"] == "50912" and row["valuenum"]:
            at = datetime.fromisoformat(row["storetime"])
            results[row["subject_id"]].append((at, Decimal(row["valuenum"]), row["hadm_id"]))
    for stay in _rows(folder, "admissions"):
        start, end = (datetime.fromisoformat(stay[key]) for key in ("admittime", "dischtime"))
        own = results[stay["subject_id"]]
        injuries = [
            at
            for at, value, linked in own
            for before, earlier, _ in own
            if (start < at or linked == stay["hadm_id"]) and before < at <= end
            if (at - before <= 48 * HOUR and value - earlier >= Decimal("0.3"))
            or (at - before <= 168 * HOUR and value >= earlier * Decimal("1.5"))
        ]
        if injuries and min(injuries) > start + 6 * HOUR:
            yield stay["hadm_id"], min(injuries)


@pytest.mark.slow
def test_the_kdigo_example_finds_the_episodes_that_plain_loops_find(public_data):
    folder = public_data / "mimic-iv-demo"
    request = Request(folder, config=ROOT / "examples" / "kdigo.yaml")
    labels = Chain(make_plan(request)).labels.frames["labels"].filter(event=OCCURRED)
    minutes = (pl.col("duration_days") * 24 * 60).round().cast(pl.Int64)
    found = labels.select(
        "source_visit_id", pl.col("prediction_time") + pl.duration(minutes=minutes)
    )
    assert set(found.rows()) == set(_plain_injuries(folder))
    assert found.n_unique() > 30
