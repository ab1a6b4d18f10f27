from collections import Counter
from datetime import date, datetime, time, timedelta

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ehrpipe.tables.tokens import token_rows
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary
from tests.deliveries import deliver
from tests.engine import ingested
from tests.reference import Event, Stay, Subject, day, tokenise

# Few days and hours, so that ties, overlaps and birthdays are the rule.
FIRST_DAY = date(2020, 2, 24)
BIRTHS = [date(1960, 2, 29), date(1920, 1, 1), date(1980, 2, 27), date(2020, 2, 26)]


def moment(random, first=0, last=10):
    chosen = FIRST_DAY + timedelta(random.randint(first, last))
    hour = random.choice([None, 8, 16])
    return chosen if hour is None else datetime.combine(chosen, time(hour))


def cohort(random):
    subjects, stays, events = [], [], []
    for name in "abcdefgh":
        subjects.append(
            Subject(name, random.choice(BIRTHS), random.choice([None, moment(random, 2)]))
        )
        for _ in range(random.randint(0, 6)):
            start = moment(random)
            offset = (day(start) - FIRST_DAY).days
            end = (
                None
                if random.random() < 0.07
                else moment(random, offset, offset + random.choice([0, 1, 6]))
            )
            stays.append(Stay(name, f"v{len(stays)}", start, end))
    for name in "abcdefgh":
        own = [stay.visit for stay in stays if stay.id == name]
        for _ in range(random.randint(0, 12)):
            visit = random.choice([*own, None, None, "v0", "nowhere"])
            events.append(
                Event(
                    name,
                    visit,
                    random.choice([None, moment(random), moment(random)]),
                    random.choice("WXYZ"),
                )
            )
    return subjects, stays, events


def as_text(kind, rows):
    lines = (",".join("" if cell is None else str(cell) for cell in row) for row in rows)
    return "\n".join([",".join(kind._fields), *lines])


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True))
def test_polars_agrees_with_the_plain_engine(tmp_path, random):
    subjects, stays, events = cohort(random)
    tokens, ledger = tokenise(subjects, stays, events)

    tables = {"subjects": (Subject, subjects), "visits": (Stay, stays), "events": (Event, events)}
    result = ingested(deliver(tmp_path, **{name: as_text(*rows) for name, rows in tables.items()}))
    frames, counted = result.frames, result.facts.counts["ledger"]["events"]
    assert Counter(counted["set_aside"] | {"kept": counted["kept"]}) == ledger

    rows = token_rows(frames["visits"], frames["events"], Vocabulary(SPECIAL_CODES))
    rows = rows.with_columns(frames["visits"]["subject_id"].gather(rows["visit_index"]))
    assert rows.select("subject_id", "visit_id", "age", "code").rows() == tokens
