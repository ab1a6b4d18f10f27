"""Lengths of time in days: how settings spell them, and how columns and sentences name them.

A whole number of days is an int, so that it is stored and shown as `30` and not as `30.0`.
"""

import re
from datetime import timedelta

MINUTES_A_DAY = 24 * 60
MINUTES = {"m": 1, "min": 1, "h": 60, "d": MINUTES_A_DAY}


def parse_days(text: str) -> float:
    """`30`, `1.5`, `30d`, `6h` or `90min`, to the minute."""
    number = r"-?(?:\d{1,12}\.?\d*|\.\d+)"
    spelled = re.fullmatch(rf"({number}) ?(m|min|h|d)?", text.strip().lower())
    if not spelled:
        raise ValueError(f'expected a number of days, or of hours as in 6h, not "{text}".')
    minutes = round(float(spelled[1]) * MINUTES[spelled[2] or "d"])
    if float(spelled[1]) and not minutes:
        raise ValueError(f'"{text}" is under a minute, which is the shortest length of time.')
    return minutes / MINUTES_A_DAY if minutes % MINUTES_A_DAY else minutes // MINUTES_A_DAY


def as_timedelta(days: float) -> timedelta:
    return timedelta(minutes=round(days * MINUTES_A_DAY))


def _in_largest_unit(days: float) -> tuple[int, str]:
    minutes = round(days * MINUTES_A_DAY)
    unit = next(unit for unit in ("d", "h", "min") if minutes % MINUTES[unit] == 0)
    return minutes // MINUTES[unit], unit


def short_name(days: float) -> str:
    """`30d` or `6h`."""
    return "{}{}".format(*_in_largest_unit(days))


def risk_column(days: float) -> str:
    return f"risk_{short_name(days)}"


def horizon_key(days: float) -> str:
    """A horizon's key in a summary: `30` or `6h`. `parse_days` reads it back."""
    return short_name(days).removesuffix("d")


def in_words(days: float) -> str:
    """`30 days`, `1 day` or `6 hours`."""
    count, unit = _in_largest_unit(days)
    word = {"d": "day", "h": "hour", "min": "minute"}[unit]
    return f"{count:,} {word}" if count == 1 else f"{count:,} {word}s"
