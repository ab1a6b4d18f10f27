"""Clean tables, ways to plant a fault in them, and the checks in memory."""

from datetime import date, timedelta

import polars as pl

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.graphs.memory import Chain
from tests.deliveries import MAPPING, deliver

SUBJECTS = 240
STRICT = (
    MAPPING[: MAPPING.index("validation:")].replace('"time?"', "time").replace('"value?"', "value")
)


def clean_tables():
    """Two visits a subject, with a diagnosis and a lab each. One subject in four dies."""
    subjects, visits, events = [], [], []
    for n in range(SUBJECTS):
        start = date(2020, 1, 1) + timedelta(n * 37 % 300)
        death = str(start + timedelta(100)) if n % 4 == 0 else None
        subjects.append((f"s{n}", f"{1940 + n % 30}-03-04", death))
        for k in range(2):
            day, visit = start + timedelta(40 * k), f"v{n}-{k}"
            visits.append((f"s{n}", visit, str(day), str(day + timedelta(3))))
            events.append((f"s{n}", visit, f"DX{(n + k) % 7}", str(day), None, None))
            events.append((f"s{n}", visit, "K", str(day), str(3 + n % 19 / 10), "mmol/L"))
    columns = {
        "subjects": (subjects, "id birth death"),
        "visits": (visits, "id visit start end"),
        "events": (events, "id visit code time value unit"),
    }
    return {
        name: pl.DataFrame(rows, dict.fromkeys(names.split(), pl.String), orient="row")
        for name, (rows, names) in columns.items()
    }


def written(folder, tables):
    texts = {
        n: t if isinstance(t, bytes) else t.write_csv() for n, t in tables.items() if t is not None
    }
    deliver(folder, STRICT, **texts)
    for name in tables.keys() - texts.keys():
        (folder / f"{name}.csv").unlink()
    return folder


def cells(column, value, rows=(5, 9, 13)):
    """In `events` these rows are labs. In `subjects` and `visits` they are of three survivors."""
    chosen = pl.int_range(pl.len()).is_in(rows)
    value = value if isinstance(value, pl.Expr) else pl.lit(value, pl.String)
    return lambda t: t.with_columns(pl.when(chosen).then(value).otherwise(column).alias(column))


def added(*rows):
    return lambda t: pl.concat([t, pl.DataFrame(list(rows), t.schema, orient="row")])


def in_memory(data, *overrides):
    """The checks, as a summary holds them, and the error that refuses the delivery, if any."""
    steps = Chain(make_plan(Request(data, overrides=overrides)))
    return {"checks": steps.checks}, steps.refusal
