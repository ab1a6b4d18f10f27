"""An export cut at any date gives the same inputs and risks, before that date, as the full one."""

import random
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe import api
from tests.deliveries import MAPPING, QUICK_MODEL, deliver, run
from tests.engine import ingested

FIRST_DAY, DAYS = date(2018, 1, 1), 1000
AGED = MAPPING.replace("birth: birth", "birth: {year: year, age: age}")


@dataclass(frozen=True)
class Row:
    cells: dict
    entered: date  # the first day on which an export holds it


def day(moment):
    return moment.date() if isinstance(moment, datetime) else moment


def moment(chance, on):
    return chance.choice([on, datetime.combine(on, time(chance.choice([0, 9, 17])))])


def later(chance, on, *days):
    return day(on) + timedelta(chance.choice(days))


def messy_subject(chance, name):
    """Nested, long and never-closed stays; reused IDs; late, backdated and stray events."""
    subjects, visits, events = [], [], []
    death = moment(chance, later(chance, FIRST_DAY, 300, 700)) if chance.random() < 0.3 else None
    born = chance.choice([1925, 1929, 1960])
    for year in (2017, 2019, 2020):
        age = year - born - chance.randint(0, 1)
        cells = {"id": name, "year": year, "age": age if age < 90 else "> 89", "death": death}
        subjects.append(Row(cells, date(year, 1, 1)))

    def add_event(visit, at, entered):
        value = chance.choice([None, "1.5", "2", "7", ">50", "positive"])
        cells = {"id": name, "visit": visit, "code": chance.choice("KLMN"), "time": at}
        events.extend([Row(cells | {"value": value}, entered)] * chance.choice([1, 1, 1, 2]))

    # An ID comes back only after its stay has ended, and then its events all have a time:
    # otherwise no rule could tell the stays' rows apart.
    on, free_from = FIRST_DAY, FIRST_DAY
    for number in range(chance.randint(2, 9)):
        on = later(chance, on, 0, 1, 3, 40, 200)
        start = moment(chance, on)
        end = moment(chance, later(chance, on, 1, 2, 30, 500)) if chance.random() < 0.85 else None
        reused = end is not None and on > free_from and chance.random() < 0.5
        visit = "again" if reused else f"{name}-{number}"
        free_from = day(end) + timedelta(5) if reused else free_from
        visits.append(Row({"id": name, "visit": visit, "start": start, "end": end}, on))
        for _ in range(chance.randint(0, 4)):
            at = later(chance, on, 1, 2, 4) if reused else later(chance, on, -90, 0, 1, 4, 400)
            add_event(visit, moment(chance, at), max(at, on))
        if end and not reused:
            add_event(visit, None, day(end))
    for _ in range(chance.randint(0, 15)):
        at = FIRST_DAY + timedelta(chance.randrange(DAYS))
        add_event(
            chance.choice([None, None, "nowhere", "s0-3", "s1-5"]) if name > "s2" else None,
            moment(chance, at),
            at,
        )
    return subjects, visits, events


def messy_export(seed, subjects=40):
    chance = random.Random(seed)
    parts = zip(*(messy_subject(chance, f"s{n}") for n in range(subjects)), strict=True)
    tables = ([row for rows in part for row in rows] for part in parts)
    return dict(zip(("subjects", "visits", "events"), tables, strict=True))


def cut_at(export, last_day):
    def as_known(row):
        future = [key for key in ("death", "end") if day(row.cells.get(key) or date.min) > last_day]
        return replace(row, cells=row.cells | dict.fromkeys(future))

    return {
        name: [as_known(row) for row in rows if row.entered <= last_day]
        for name, rows in export.items()
    }


def written(folder, export):
    def text(rows):
        lines = (",".join(str(cell or "") for cell in row.cells.values()) for row in rows)
        return "\n".join([",".join(rows[0].cells), *lines])

    return deliver(folder, AGED, **{name: text(rows) for name, rows in export.items()})


def history(result, last_day):
    """All that a model is given of the visits that had ended by then."""
    visits = result.frames["visits"].drop("subject_index")
    events = result.frames["events"].with_columns(pl.col(pl.Enum).cast(pl.String))
    events = events.hstack(visits.select("subject_id", "end")[events["visit_index"]])
    over = pl.col("end").dt.date() <= last_day
    return visits.filter(over).rows(), events.filter(over).drop("visit_index").rows()


@pytest.mark.parametrize("seed", range(3))
def test_a_cut_export_has_the_same_visits_and_events_before_the_cut(tmp_path, seed):
    export = messy_export(seed)
    full = ingested(written(tmp_path / "full", export))
    for days in random.Random(seed).sample(range(30, DAYS), 4):
        last_day = FIRST_DAY + timedelta(days)
        visits, events = history(
            ingested(written(tmp_path / "cut", cut_at(export, last_day))), last_day
        )
        assert len(events) > 20
        assert (visits, events) == history(full, last_day)


@pytest.mark.slow
def test_a_cut_export_gives_the_same_risks_before_the_cut(tmp_path):
    export, last_day = messy_export(seed=7, subjects=150), FIRST_DAY + timedelta(400)
    full = written(tmp_path / "full", export)
    cut = written(tmp_path / "cut", cut_at(export, last_day))
    run("run", full, tmp_path / "out", *QUICK_MODEL, "training.cross_validate=false")

    def risks(data):
        scores = api.predict(data, tmp_path / "out", accept_drift=True)
        before = scores.filter(pl.col("prediction_time").dt.date() <= last_day)
        return before.select("subject_id", "prediction_time", "^risk_.*$")

    expected = risks(full)
    assert expected["risk_365d"].n_unique() > 100
    assert_frame_equal(risks(cut), expected, abs_tol=1e-5)
