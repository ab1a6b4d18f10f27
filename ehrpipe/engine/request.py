"""What a command was asked to do."""

from dataclasses import dataclass, field
from datetime import date, datetime, time
from pathlib import Path

from ehrpipe.errors import UsageError
from ehrpipe.locations import Data


@dataclass(frozen=True)
class Request:
    data: Data = field(repr=False)  # a URL may hold a password
    preset: str | None = None
    config: Path | None = None
    task: str | None = None
    overrides: tuple[str, ...] = ()  # key=value
    accept_drift: bool = False
    data_docs: bool = False


@dataclass(frozen=True)
class Worklist:
    as_of: datetime | None = None  # by default, the end of the data
    top: int | None = None
    reasons: int = 3
    outcome: str | None = None  # it ranks by this one, and by default by the first
    horizon_days: int | None = None  # by default the longest
    max_age_days: int = 7  # of the data, counted from `as_of` or from the day in the file's name
    named_day: date | None = None


def _instant(given: str | date) -> datetime:
    """A date means the close of that day."""
    text = str(given).strip()
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f'--as-of "{text}": write 2024-03-01 or "2024-03-01 08:00".') from None
    if moment.tzinfo or moment.year >= 9000:
        raise UsageError("--as-of: give a time on the data's own clock, with no offset.")
    return datetime.combine(moment, time.max) if len(text) <= len("2024-03-01") else moment


def asked_worklist(
    wanted: bool,
    as_of: str | date | None = None,
    top: int | None = None,
    reasons: int | None = None,
    outcome: str | None = None,
    horizon: int | None = None,
) -> Worklist | None:
    if not wanted:
        if any(option is not None for option in (as_of, top, reasons, outcome, horizon)):
            raise UsageError("--as-of, --top, --reasons, --outcome and --horizon need --worklist.")
        return None
    if (top is not None and top < 1) or (reasons or 0) < 0:
        raise UsageError("--top must be at least 1, and --reasons at least 0.")
    count = Worklist.reasons if reasons is None else reasons
    return Worklist(_instant(as_of) if as_of else None, top, count, outcome, horizon)


@dataclass(frozen=True)
class Scoring:
    """What `predict` was asked for beside the delivery."""

    model: Path  # an output folder or a zip
    to: Path
    latest_only: bool = False
    embeddings: bool = False
    keeps_files: bool = True  # False where `to` is a scratch file, and the caller wants the rows
    worklist: Worklist | None = None


@dataclass(frozen=True)
class Evaluating:
    """What `evaluate` or `recalibrate` was asked for beside the delivery."""

    model: Path  # an output folder or a zip
    to: Path  # the folder of the evaluation, or the new zip
    since: datetime | None = None  # earlier landmarks are left out
    allow_rare: bool = False  # `recalibrate` may write a zip with entries that few subjects have


def start_of(day: str | date | None) -> datetime | None:
    """The first instant of `--from`. It is on the data's own clock, as every time is."""
    if not day:
        return None
    try:
        start = datetime.fromisoformat(str(day).strip())
    except ValueError:
        start = None
    if start is None or start.tzinfo:
        raise UsageError(f'--from: "{day}" is not a plain date. Write it as YYYY-MM-DD.')
    return start
