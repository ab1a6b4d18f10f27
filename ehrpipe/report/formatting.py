"""How numbers and text from data are written, in HTML and Markdown alike."""

import math
import re
from collections.abc import Sequence

from ehrpipe.durations import in_words
from ehrpipe.facts import Estimate, TaskInWords

ABSENT = "\N{EN DASH}"
_UNSEEN = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class Few(int):
    """A count that is hidden. All that is known of it is that it lies below this one."""

    def __format__(self, spec: str) -> str:
        return f"<{int(self):,}"


def visible(text: str) -> str:
    """Spells out control characters, which could hide or reorder the text around them."""
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def count(number: float | None) -> str:
    if number is None:
        return ABSENT
    return f"{number:,.0f}" if number == int(number) else f"{number:,.1f}"


def counted(number: int, noun: str) -> str:
    """`noun` is a regular plural."""
    return f"{number:,} {noun.removesuffix('s') if number == 1 else noun}"


def share(part: float, whole: float) -> str:
    """Only none is 0% and only all is 100%: one bad row in a million must still show."""
    if not whole or isinstance(part, Few):
        return ABSENT
    percent = 100 * part / whole
    if part in (0, whole):
        return f"{percent:.0f}%"
    if 99.9 < percent < 100:
        return "over 99.9%"
    return f"{percent:.{max(1, 1 - math.floor(math.log10(percent)))}f}%"


def decimal(number: float, places: int = 3, *, signed: bool = False) -> str:
    return f"{number:{'+' * signed}.{places}f}".replace("-", "\N{MINUS SIGN}")


def percent(part: float) -> str:
    """The number alone, with two digits even where it is tiny."""
    size = abs(100 * part)
    return decimal(100 * part, min(1 - math.floor(math.log10(size)), 4) if 0 < size < 1 else 1)


def rate(threshold: float) -> str:
    """As the user wrote it."""
    return f"{100 * threshold:g}%"


def in_brackets(part: float, whole: float) -> str:
    """Nothing, where there is no share to give."""
    return "" if (text := share(part, whole)) == ABSENT else f" ({text})"


def interval(found: Estimate, places: int = 3, *, signed: bool = False) -> str:
    return " to ".join(decimal(end, places, signed=signed) for end in (found["low"], found["high"]))


def estimate(found: Estimate | None, places: int = 3, *, signed: bool = False) -> str:
    if not found:
        return ABSENT
    value = decimal(found["value"], places, signed=signed)
    return f"{value} ({interval(found, places, signed=signed)})"


def listed(items: Sequence[object], joint: str = "and") -> str:
    *first, last = [str(item) for item in items] or [""]
    return f"{', '.join(first)} {joint} {last}" if first else last


def days(horizons: Sequence[float]) -> str:
    """`30 and 90 days`, or `6 hours, 12 hours and 1 day`."""
    if any(horizon % 1 for horizon in horizons):
        return listed([in_words(horizon) for horizon in horizons])
    whole = [int(horizon) for horizon in horizons]
    return f"{listed(whole)} day{'' if whole == [1] else 's'}"


def task_horizons(task: TaskInWords) -> str:
    if own := task.get("outcome_horizons"):
        return listed([f"{days(horizons)} ({name})" for name, horizons in own.items()])
    return days(task["horizons_days"])


def longest_days(task: TaskInWords, outcome: str) -> float:
    return max(task.get("outcome_horizons", {}).get(outcome, task["horizons_days"]))
