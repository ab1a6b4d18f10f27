"""An invented hospital in which nothing known by hour 24 of a stay tells who will die in it.

Everything after that hour does: the later results, the length of the stay and its billing code.
"""

import random
from datetime import datetime, timedelta

from tests.deliveries import MAPPING, deliver

FIRST_DAY, HOUR = datetime(2020, 1, 1, 8), timedelta(hours=1)
LANDMARKS = {
    "after_visit_start": "task.landmarks={after_visit_start: 24h}",
    "first": "task.landmarks={first: REVIEW}",
    "file": "task.landmarks={file: cohort, time: time}",
}
IN_HOSPITAL = ("task.outcome={event: death, until: discharge}", "task.horizons_days=30")
_HEADERS = {
    "subjects": "id,birth,death",
    "visits": "id,visit,start,end",
    "events": "id,visit,code,time,value",
    "cohort": "id,time",
}


def _subject(number, future_seed, days):
    past, future = random.Random(number), random.Random(f"{future_seed}:{number}")
    name, start = f"s{number}", FIRST_DAY + timedelta(past.randrange(days))
    landmark, clinic = start + 24 * HOUR, start - timedelta(past.randint(5, 90))
    yield "visits", name, f"{name}-0", clinic, clinic + HOUR
    yield "events", name, f"{name}-0", f"DX//{past.randrange(8)}", "", ""
    yield "events", name, name, "REVIEW", landmark, ""
    yield "cohort", name, landmark
    for hour in past.sample(range(25), 4):
        yield "events", name, name, past.choice("KLM"), start + hour * HOUR, past.randint(1, 9)

    dies = future.random() < 0.3
    end = landmark + HOUR * (future.randint(1, 20) if dies else future.randint(30, 90))
    is_open = future_seed and not dies and start > FIRST_DAY + timedelta(days - 200)
    yield "subjects", name, f"{past.randint(1930, 1990)}-05-05", end if dies else ""
    yield "visits", name, name, start, "" if is_open else end
    yield "events", name, name, "BILL//fatal" if dies else "BILL//home", "", ""
    yield "events", name, name, "ROUND//fatal" if dies else "ROUND//home", landmark.date(), ""
    for code in "KLM":
        yield "events", name, name, code, landmark + HOUR / 60, 99 if dies else 0


def wards(folder, subjects, future_seed=0, days=300):
    """Another `future_seed` redraws all that follows each subject's landmark, and nothing else."""
    lines = {table: [header] for table, header in _HEADERS.items()}
    for number in range(subjects):
        for table, *cells in _subject(number, future_seed, days):
            lines[table].append(",".join(map(str, cells)))
    return deliver(folder, MAPPING, **{table: "\n".join(rows) for table, rows in lines.items()})
