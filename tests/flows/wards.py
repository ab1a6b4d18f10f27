"""A hospital with a year of stays, so that every day of it has a worklist for two tasks."""

from datetime import date, timedelta

import numpy as np
import polars as pl

from tests.deliveries import LINEAR, MAPPING, run

CONFIG = MAPPING.replace("2025-12-31", "2020-12-31") + "task: {horizons_days: 60}\n"
TASKS = ("mortality", "readmission")


def tables(marker="", subjects=900):
    """The SICK die or come back more often than the WELL."""
    draw, end, people, stays = np.random.default_rng(0), date(2020, 12, 31), [], []
    for number in range(subjects):
        subject, is_sick = f"s{number}{marker}", draw.random() < 0.5
        day, death = date(2020, 1, 1) + timedelta(int(draw.integers(360))), None
        while day + timedelta(3) <= end:
            code = "SICK" if is_sick else "WELL"
            stays.append((subject, f"v{len(stays)}", day, day + timedelta(3), code))
            day, fate = (
                day + timedelta(int(draw.integers(5, 25))),
                draw.random() / (1 + 3 * is_sick),
            )
            if fate > 0.14:
                break
            if fate < 0.07:
                death = day if day <= end else None
                break
        people.append((subject, date(1950, 1, 1), death))
    visits = pl.DataFrame(stays, ["id", "visit", "start", "end", "code"], orient="row")
    return {
        "subjects": pl.DataFrame(people, ["id", "birth", "death"], orient="row"),
        "visits": visits.drop("code"),
        "events": visits.select("id", "visit", "code", time="end"),
    }


def train_both(data, out, config):
    config.write_text(CONFIG)
    for task in (None, TASKS[1]):  # the config's own is the first
        run("run", data, out, *LINEAR, task=task, config=config)
