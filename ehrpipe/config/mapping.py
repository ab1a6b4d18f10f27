"""The mapping grammar: which files and columns give subjects, visits and events.

`Columns` is a first-of list: a row takes its first non-empty cell, and one of the columns must
exist. A name that ends in `?` may be absent from the file.
"""

import re
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import ClassVar, Literal
from zoneinfo import ZoneInfo

from ehrpipe.config.convert import require_at_least
from ehrpipe.durations import MINUTES

Columns = tuple[str, ...]

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
ATTRIBUTE = "attribute:"  # before an attribute's name, it gives the column in every frame
CROSSWALK = "crosswalk.parquet"  # a block's, as `read` stores it for a model to take
_FORMAT_WORDS = ("day_first", "month_first", "spreadsheet")
LIMITS = ("timeout_minutes", "max_extract_gb")  # the keys of `source` that are no mapping
RESERVED_TABLES = ("subjects", "visits", "deaths", "follow_up", "splits", "tokens", "labels")
# An attribute becomes a column beside these, in labels and scores.
_OUTPUT_COLUMNS = re.compile(
    r"subject_id|(source_)?visit_id|prediction_time|duration_days|event|split|outcome|model"
    r"|risk_\d+(d|h|min)|rank|as_of|landmark_age_days|reasons|embedding(_\d+)?"
)
MISSING_VALUES = (
    *("NULL", "null", "NA", "N/A", "n/a", "#N/A", "\\N", "NaN", "nan", "NaT", "None", "<NA>"),
    *(".", "0000-00-00"),  # as SAS and MySQL write it
)

MAX_DAYS = 36_525  # a hundred years: the longest horizon, washout, delay or time into a stay


def length_of_time(text: str, key: str) -> timedelta:
    spelled = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?(m|min|h|d)", text.strip().lower())
    if not spelled:
        raise ValueError(
            f'{key}: "{text}" is no length of time. Write a number with m, h or d, as in 24h.'
        )
    minutes = float(spelled[1]) * MINUTES[spelled[2]]
    if minutes > MAX_DAYS * MINUTES["d"]:
        raise ValueError(f"{key}: {text} is past the limit of {MAX_DAYS:,} days.")
    return timedelta(minutes=minutes)


def require_lengths(section: object, *names: str) -> None:
    """For a `__post_init__`. A field that is None passes."""
    for name in names:
        if (days := getattr(section, name)) is not None and not 0 < days <= MAX_DAYS:
            raise ValueError(f"{name}: must be above 0 and at most {MAX_DAYS:,} days, as in 6h.")


def _require_formats(formats: tuple[str, ...]) -> None:
    for text in formats:
        known = re.fullmatch(r"([^%]|%[-_0.:#369]*[YymbBhdeaAjDFHkIlPpMSfRTrZzs+%])*", text)
        if text not in _FORMAT_WORDS and not (known and "%" in text):
            raise ValueError(
                f'time_format: "{text}" is no format. Give a strftime pattern such as '
                f'"%d/%m/%Y", or one of: {", ".join(_FORMAT_WORDS)}.'
            )


def _require_century(year: int | None) -> None:
    if year is not None and not 1000 <= year <= 2400:
        raise ValueError("century_from: give a year of four digits, such as 1925.")


def require_date(text: str, key: str = "") -> None:
    try:
        date.fromisoformat(text)
    except ValueError:
        raise ValueError(f'{key}"{text}" is no date. Write it as YYYY-MM-DD.') from None


@dataclass(frozen=True)
class Time:
    SHORTHAND: ClassVar[str] = "column"

    column: Columns = ()
    midnight_is_date: bool = False
    time_format: tuple[str, ...] = ()
    century_from: int | None = None  # the first of the hundred years that two digits can mean
    year: Columns = ()
    month: Columns = ()
    day: Columns = ()
    age: Columns = ()  # the subject's age in `year`
    # An event's time from one of the `sampled` columns, or from any if none is listed, says when
    # a sample was taken. Its result is known only `delay` later.
    sampled: Columns = ()
    delay: str | None = None

    def __post_init__(self) -> None:
        _require_formats(self.time_format)
        _require_century(self.century_from)
        if not (self.column or self.year) or (self.column and self.age):
            raise ValueError("give a column, or `year` with `month` and `day` or with `age`.")
        if self.sampled and not self.delay:
            raise ValueError("delay: say how long after sampling a result is known, as in 12h.")
        if not set(self.sampled) <= set(self.column):
            raise ValueError("sampled: name columns that are listed in `column`.")
        if self.delay:
            length_of_time(self.delay, "delay")

    @property
    def wait(self) -> timedelta:
        return length_of_time(self.delay or "0h", "delay")


@dataclass(frozen=True)
class Condition:
    SHORTHAND: ClassVar[str] = "is"

    is_: tuple[str, ...] = ()
    not_: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()
    not_prefix: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sex:
    """Without `female` and `male`, the usual words and codes are understood."""

    SHORTHAND: ClassVar[str] = "column"

    column: Columns = ()
    female: tuple[str, ...] = ()
    male: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if (self.female or self.male) and not self.column:
            raise ValueError("column: name the column that holds these values.")
        if {text.lower() for text in self.female} & {text.lower() for text in self.male}:
            raise ValueError("male: a value is also listed under `female`. List it once.")


@dataclass(frozen=True)
class Operator:
    """A column that says whether a value is only a bound, and its cells for each side."""

    SHORTHAND: ClassVar[str] = "column"

    column: Columns = ()
    above: tuple[str, ...] = (">", ">=")
    below: tuple[str, ...] = ("<", "<=")


@dataclass(frozen=True, kw_only=True)
class _Origin:
    file: tuple[str, ...] = ()
    query: str | None = None

    def __post_init__(self) -> None:
        if bool(self.file) == bool(self.query):
            raise ValueError("file: name the table's file or give a `query`, but not both.")


@dataclass(frozen=True, kw_only=True)
class Table(_Origin):
    subject_id: Columns = ()
    where: dict[str, Condition] = field(default_factory=dict)
    time_format: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require_formats(self.time_format)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Subjects(Table):
    birth: Time
    sex: Sex = Sex()
    death: Time | None = None
    died: dict[str, Condition] = field(default_factory=dict)  # a flag, tested like `where`
    attributes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Visits(Table):
    visit_id: Columns = ()
    start: Time | None = None
    end: Time | None = None
    kind: Columns = ()
    inpatient_kinds: tuple[str, ...] = ()  # what the built-in readmission task counts; all, if none
    death: Time | None = None
    died: dict[str, Condition] = field(default_factory=dict)
    in_progress: dict[str, Condition] = field(default_factory=dict)  # such a row's end is not real
    ended: dict[str, Condition] = field(default_factory=dict)  # it is over, even with no end
    attributes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start is None and self.end is None:
            raise ValueError("end: name the column of the visit's end, of its start, or both.")


@dataclass(frozen=True, kw_only=True)
class Deaths(Table):
    time: Time


@dataclass(frozen=True, kw_only=True)
class Splits(Table):
    split: Columns = ("split",)
    optional: bool = False
    other_names: Literal["refuse", "held_out"] = "refuse"


@dataclass(frozen=True, kw_only=True)
class Descriptions(_Origin):
    code: tuple[str, ...]
    text: Columns


@dataclass(frozen=True, kw_only=True)
class Ancestors(_Origin):
    """By a rule, from a table, or both."""

    SHORTHAND: ClassVar[str] = "system"

    system: Literal["icd", "icd_procedures", "atc"] | None = None
    prefix_lengths: tuple[int, ...] = ()
    code: tuple[str, ...] = ("code",)
    ancestor: tuple[str, ...] = ("ancestor",)
    private: bool = False  # the table lists the codes that patients have, so no model carries it
    only: str = ""  # of the block's templates, those that start so

    def __post_init__(self) -> None:
        if self.has_table:
            super().__post_init__()
        elif not (self.system or self.prefix_lengths):
            raise ValueError("give icd, atc, `prefix_lengths`, or a `file` of ancestors.")
        if self.system and self.prefix_lengths:
            raise ValueError(f"prefix_lengths: {self.system} has its own. Set `system: null`.")
        if min(self.prefix_lengths, default=1) < 1:
            raise ValueError("prefix_lengths: each must be at least 1.")
        if not (self.code and self.ancestor):
            raise ValueError("name the table's columns in `code` and `ancestor`.")

    @property
    def has_table(self) -> bool:
        return bool(self.file or self.query)


@dataclass(frozen=True, kw_only=True)
class Events(Table):
    code: tuple[str, ...]  # first-of templates
    visit_id: Columns = ()
    subject_from_visit: bool = False
    time: Time | None = None
    # Rows that are coded afterwards, tested like `where`. They are known when their visit ends.
    known_at_discharge: dict[str, Condition] = field(default_factory=dict)
    value: Columns = ()
    operator: Operator = Operator()
    category: Columns = ()  # a coded result, for rows with no number
    unit: Columns = ()
    each: tuple[str, ...] = ()  # side-by-side code columns, which fill {each} in turn
    unmapped: tuple[str, ...] = ()
    static: bool = False  # traits, known from the start
    untimed_is_static: bool = False
    optional: bool = False  # its file may be absent, without a warning
    input: bool = True  # false: for outcomes, landmarks and eligibility alone
    not_input: dict[str, Condition] = field(default_factory=dict)  # the same, for some of its rows
    strip_dots: bool = False
    prefix_length: int | None = None
    crosswalk: str | None = None
    descriptions: Descriptions | None = None
    ancestors: Ancestors | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.code:
            raise ValueError('code: give a column or a template, such as "DX//{DxCode}".')
        for template in self.code:
            if re.search(r"[{}]", PLACEHOLDER.sub("", template)):
                raise ValueError("code: a brace is unmatched. Write columns as {Name}.")
        if bool(self.each) != any("{each}" in template for template in self.code):
            raise ValueError("each: list the columns in `each` and write {each} in `code`.")
        if self.static and self.time:
            raise ValueError("static: traits have no time. Remove `time` or `static`.")
        if self.static and self.ancestors:
            raise ValueError("ancestors: traits have none. Remove `ancestors` or `static`.")
        require_at_least(1, self, "prefix_length")


@dataclass(frozen=True, kw_only=True)
class Periods(Table):
    end: Time
    start: Time | None = None


@dataclass(frozen=True, kw_only=True)
class CohortTable(Table):
    time: Time


@dataclass(frozen=True)
class FollowUp:
    """Until when outcomes are known. `at` is a date, a subjects column, or an inferred end."""

    SHORTHAND: ClassVar[str] = "at"

    at: str | None = None
    periods: Periods | None = None
    days_after_landmark: int | None = None
    until: str | None = None  # the date on which open periods end

    def __post_init__(self) -> None:
        if sum(v is not None for v in (self.at, self.periods, self.days_after_landmark)) != 1:
            raise ValueError(
                "say until when outcomes are known: a date, a column, end_of_data, last_record, "
                "`periods` or `days_after_landmark`."
            )
        require_at_least(1, self, "days_after_landmark")
        if self.until and not self.periods:
            raise ValueError("until: applies only with `periods`.")
        if stated := self.at if self.rule == "date" else self.until:
            require_date(stated)

    @property
    def rule(self) -> str:
        if self.at is None:
            return "periods" if self.periods else "days_after_landmark"
        if self.at in ("end_of_data", "last_record"):
            return self.at
        return "date" if re.fullmatch(r"[\d./-]+", self.at) else "column"


@dataclass(frozen=True, kw_only=True)
class Source:
    subject_id: Columns = ()
    visit_id: Columns = ()
    subjects: Subjects
    visits: Visits | None = None
    deaths: Deaths | None = None
    splits: Splits | None = None
    events: dict[str, Events] = field(default_factory=dict)
    follow_up_ends: FollowUp
    # The table of `task.landmarks`, which `Config` puts here to be read like any other.
    landmarks: CohortTable | None = field(default=None, metadata={"derived": True})
    deaths_after_follow_up: Literal["censor", "count"] | None = None  # None censors, if few
    observed_from: str | None = None  # the date from which the source holds everyone's records
    encoding: str | None = None
    time_format: tuple[str, ...] = ()
    century_from: int | None = None
    time_zone: str | None = None
    decimal: Literal["auto", "point", "comma"] = "auto"
    missing_values: tuple[str, ...] = MISSING_VALUES
    # These change no row, so no stage's key and no model holds them.
    timeout_minutes: float = field(default=120, compare=False)
    max_extract_gb: float = field(default=100, compare=False)

    def __post_init__(self) -> None:
        self._check_spellings()
        self._check_tables()
        if self.observed_from is not None:
            require_date(self.observed_from, "observed_from: ")
        for name in LIMITS:
            if getattr(self, name) <= 0:
                raise ValueError(f"{name}: must be above 0.")

    def _check_spellings(self) -> None:
        _require_formats(self.time_format)
        _require_century(self.century_from)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                f'encoding: "{self.encoding}" is unknown. Give one such as utf-8, cp1250 or gbk.'
            ) from None
        try:
            ZoneInfo(self.time_zone or "UTC")
        except (LookupError, ValueError, OSError):
            raise ValueError(
                f'time_zone: "{self.time_zone}" is unknown. Give one such as Europe/Berlin or UTC.'
            ) from None

    def _check_tables(self) -> None:
        if len(self.events) > 250:
            raise ValueError("events: more than the limit of 250 blocks. Merge some.")
        for name, block in self.events.items():
            if name in RESERVED_TABLES or not re.fullmatch(r"\w[\w-]*", name):
                raise ValueError(f'events: "{name}" cannot name a block. Choose another word.')
            linked = self.visits is not None and (block.visit_id or self.visit_id)
            if not linked and (not (block.time or block.static) or block.subject_from_visit):
                raise ValueError(
                    f'events: "{name}" has no link to a visit. Map `visit_id`, or give the block '
                    "its own subject, and a `time` or `static: true`."
                )
        if self.visits is None and not self.events:
            raise ValueError("visits: map a table of visits, or at least one block of events.")
        if not self.subject_id and not all(table.subject_id for table in self.tables.values()):
            raise ValueError("subject_id: name the column that identifies a subject.")
        for name in self.attributes:
            if _OUTPUT_COLUMNS.fullmatch(name) or self.attributes.count(name) > 1:
                raise ValueError(
                    f'the attribute "{name}" has the name of another column of the labels. '
                    "List it once, or rename it in a query."
                )

    @property
    def attributes(self) -> tuple[str, ...]:
        """The names of the subjects' attributes, and then of the visits'."""
        columns = (*self.subjects.attributes, *(self.visits.attributes if self.visits else ()))
        return tuple(column.removesuffix("?") for column in columns)

    @property
    def filter_is_cohort(self) -> bool:
        """False where `where` picks the births out of a table of events, as in MEDS."""
        subjects = self.subjects
        return not any(
            (block.file, block.query) == (subjects.file, subjects.query)
            and block.where.get(column, test) != test
            for block in self.events.values()
            for column, test in subjects.where.items()
        )

    @property
    def tables(self) -> dict[str, Table]:
        """Every mapped table, under its name in the ledger."""
        named: dict[str, Table | None] = {
            "subjects": self.subjects,
            "visits": self.visits,
            "deaths": self.deaths,
            "follow_up": self.follow_up_ends.periods,
            "splits": self.splits,
            "landmarks": self.landmarks,
            **self.events,
        }
        return {name: table for name, table in named.items() if table is not None}
