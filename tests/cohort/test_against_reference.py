from datetime import date, datetime, time, timedelta

import pytest
import yaml
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ehrpipe.tensors.labels import NOT_AT_RISK, outcome_columns
from tests.cohort.reference import Export, Listed, Period, Result, Stay, Subject, study
from tests.deliveries import deliver
from tests.engine import Study
from tests.reference import day

# Few days and hours, so that ties, overlaps, transfers and birthdays are the rule.
FIRST_DAY = date(2020, 2, 24)
BIRTHS = [date(1960, 2, 29), date(1980, 2, 27), date(1980, 3, 1)]
CLOCKS = [None, None, time(0, 10), time(8), time(16), time(23, 30)]
NAMES = "abcdefghijkl"
ICD = ["I50", "I50.9", "I5091", "I51.0", "I52"]

SOURCE = yaml.safe_load("""
subject_id: id
visit_id: visit
subjects: {file: subjects, birth: birth, death: death, attributes: [family]}
visits: {file: visits, start: start, end: end, kind: kind, attributes: [site]}
events:
  events: {file: events, code: code, time: time, value: value}
  notes: {file: notes, code: code, time: time, input: false}
""")
OUTCOMES = yaml.safe_load("""
death: death
back: next_visit
admitted: {event: next_visit, visit_kinds: ward}
first_x: {codes: X}
next_y: {codes: [Y, N], recurrent: true}
x_or_death: {any: [first_x, death]}
x_again_or_y: {any: [first_x, next_y], recurrent: true}
soon_y: {codes: Y, recurrent: true, horizons_days: [8h, 40h]}
k_rises: {codes: K, rises_by: 0.3, within_days: 48h}
k_rises_high: {codes: K, rises_times: 1.5, within_days: 7, above: 1.3, recurrent: true}
k_falls: {codes: K, falls_by: 0.3, within_days: 16h, recurrent: true, horizons_days: 2}
second_y: {codes: [Y, N], at_least: 2}
third_soon: {block: events, ranges: I49-I51, at_least: 3, apart_days: 8h, within_days: 6}
failure_again: {block: [events, notes], codes: I50, at_least: 2, apart_days: 2, recurrent: true}
""")
IN_HOSPITAL = yaml.safe_load("""
dies_there: {event: death, until: discharge}
y_there: {codes: Y, recurrent: true, until: discharge}
either_there: {any: [x_or_death, next_y], until: discharge}
dies_there_or_y: {any: [dies_there, next_y]}
x_of_stay: {codes: [X, N], once_per: stay}
clinic_in_stay: {event: next_visit, visit_kinds: clinic, once_per: stay}
either_of_stay: {any: [k_rises, next_y, death], once_per: stay, until: discharge}
x_of_stay_again: {any: [x_of_stay], recurrent: true}
""")
VALUES = ["0", "0.8", "1.0", "1.1", "1.2", "1.3", "1.5", "1.65", "<1.0", ">1.3", None]
RISE = {"codes": "K", "rises_by": 0.3, "within_days": 3}
FAILURE = {"block": "events", "codes": "I50"}
TWICE = FAILURE | {"at_least": 2}
PERIODS = {"file": "periods", "start": "start", "end": "end"}
LANDMARKS = {
    "visit_end": ["visit_end", "visit_end", {"washout_days": 3}],
    "after_visit_start": [{"after_visit_start": t} for t in (["0h", "8h", "24h"], ["16h", "2d"])],
    "every": [{"every": "8h"}, {"every": "24h"}],
    "first": [
        {"first": ["W", "N"]},
        {"first": ["W", "N"], "washout_days": 2},
        {"first": RISE},
        {"first": TWICE, "washout_days": 3},
        {"first": TWICE | {"apart_days": "8h", "within_days": 2}},
    ],
    "file": [{"file": "cohort", "time": "time"}],
}
FOLLOW_UPS = [
    *("2020-03-01", "2020-03-09", "seen", "end_of_data", "last_record"),
    {"periods": PERIODS},
    {"periods": PERIODS, "until": "2020-03-03"},
    {"days_after_landmark": 5},
]
ELIGIBILITY = [
    *({}, {}, {"min_age": 40}, {"visit_kinds": "ward"}, {"from_visit": 2}),
    *({"with_codes": ["Z", "N"]}, {"without_codes": ["Z", "N"]}, {"without_codes": RISE}),
    {"with_codes": FAILURE | {"within_days": 2}},
    {"with_codes": [TWICE | {"within_days": 5}, {"codes": ["Z", "Y", "K"]}]},
    {"without_codes": [TWICE | {"apart_days": 2}, {"codes": "Z", "within_days": "30h"}]},
    {"without_codes": {"block": "notes", "ranges": "I50-I52"}},
]
SPLITS = [
    *({}, {"by": "family"}, {"by": "site"}, {"held_out_from": "2020-03-01"}),
    {"held_out_from": "2020-02-28", "by": "site"},
    {"held_out_where": {"site": ["B"]}},
    {"held_out_where": {"family": ["f1"]}},
]


def moment(random, first=0, last=10):
    chosen, clock = FIRST_DAY + timedelta(random.randint(first, last)), random.choice(CLOCKS)
    return chosen if clock is None else datetime.combine(chosen, clock)


def messy_export(random):
    def maybe(share, value):
        return value if random.random() < share else None

    export = Export([], [], [], [], [], [])
    for name in NAMES:
        death, seen = maybe(0.4, moment(random, 2)), maybe(0.8, moment(random, 4, 14))
        family = random.choice(["f1", "f2", "f3", None])
        export.subjects.append(Subject(name, random.choice(BIRTHS), death, seen, family))
        own = []
        for _ in range(random.randint(0, 4)):
            start = moment(random)
            offset = (day(start) - FIRST_DAY).days
            end = maybe(0.9, moment(random, offset, offset + random.choice([0, 1, 2, 6])))
            if random.random() < 0.04:
                start, end = moment(random, -500, -400), None
            kind, site = random.choice(["ward", "clinic"]), random.choice(["A", "A", "B", None])
            own.append(f"v{len(export.visits):02d}")
            export.visits.append(Stay(name, own[-1], start, end, kind, site))
        for rows, most, codes in (
            (export.events, 30, [*"WXYZKKK", *ICD]),
            (export.notes, 3, ["N", "N", "I50.1"]),
        ):
            for _ in range(random.randint(0, most)):
                visit, when = random.choice([*own, None, None]), maybe(0.75, moment(random))
                code = random.choice(codes)
                value = random.choice(VALUES) if code == "K" else None
                rows.append(Result(name, visit, when, code, value))
        for first in random.sample(range(-3, 9), random.randint(0, 3)):
            start, end = moment(random, first, first), moment(random, first, first + 5)
            export.periods.append(Period(name, start, maybe(0.8, end)))
        export.cohort.extend(Listed(name, moment(random)) for _ in range(random.randint(0, 3)))
    return export


def as_text(rows):
    lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
    return "\n".join([",".join(rows[0]._fields), *lines])


def random_study(random, kind):
    outcomes = OUTCOMES | ({} if kind == "visit_end" else IN_HOSPITAL)
    if random.random() < 0.2:  # with death among them, every landmark is at risk of something
        outcomes = {name: outcomes[name] for name in ("back", "first_x")}
    return {
        "source": SOURCE
        | {
            "follow_up_ends": random.choice(FOLLOW_UPS),
            "deaths_after_follow_up": random.choice(["censor", "censor", "count"]),
            "observed_from": random.choice([None, "2020-02-25"]),
        },
        "task": {
            "landmarks": random.choice(LANDMARKS[kind]),
            "outcomes": outcomes,
            "eligibility": random.choice(ELIGIBILITY),
            "horizons_days": 5,
            "gap_days": random.choice([0, 0, 0, "7h"]),
        },
        "splits": random.choice(SPLITS),
        "inputs": {
            "step_days": random.choice([None, None, "16h"]),
            "exclude": random.choice([[], ["age", "K", "I50*"]]),
        },
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", LANDMARKS)
@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # a seed does not shrink
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_the_engine_agrees_with_the_plain_reference(tmp_path, kind, random):
    export, mapping = messy_export(random), random_study(random, kind)
    texts = {name: as_text(rows) for name, rows in export._asdict().items()}
    data = deliver(tmp_path, yaml.safe_dump(mapping, sort_keys=False), **texts)
    engine = Study(data)
    config, labels = engine.chain.plan.config, engine.labels
    expected = list(study(export, config))

    named = labels.select("subject_id", "prediction_time", "split", "source_visit_id")
    assert named.rows() == [row[:4] for row in expected]
    for number, name in enumerate(config.task.outcome_names):
        wanted = [row.outcomes[number] or (0, NOT_AT_RISK) for row in expected]
        found = labels.select("subject_id", "prediction_time", *outcome_columns(number)).rows()
        for row, (days, event) in zip(found, wanted, strict=True):
            assert row[2:] == (pytest.approx(days), event), (name, row)
    assert engine.inputs == [row.record for row in expected]
    left = engine.facts["attrition"][-1]
    assert (left["subjects"], left["landmarks"]) == (labels["subject_id"].n_unique(), len(labels))


@pytest.mark.slow
@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_no_later_code_changes_who_gets_a_landmark(tmp_path, random):
    export = messy_export(random)
    mapping = random_study(random, random.choice(["first", "first", *LANDMARKS]))
    mapping["task"] |= {"outcomes": {"death": "death"}, "gap_days": 0}
    mapping["task"]["eligibility"] = random.choice([e for e in ELIGIBILITY if "codes" in str(e)])
    cut = FIRST_DAY + timedelta(random.randint(4, 8))

    def landmarks(export):
        texts = {name: as_text(rows) for name, rows in export._asdict().items()}
        labels = Study(deliver(tmp_path, yaml.safe_dump(mapping), **texts)).labels
        return [row for row in labels["subject_id", "prediction_time"].rows() if day(row[1]) < cut]

    def past(rows):
        return [row for row in rows if not row.time or day(row.time) < cut]

    earlier = export._replace(events=past(export.events), notes=past(export.notes))
    assert landmarks(earlier) == landmarks(export)
