"""What is predicted, for whom, when, and how far ahead."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from graphlib import CycleError, TopologicalSorter
from typing import Any, ClassVar, Literal, TypeVar

from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.convert import suggestion
from ehrpipe.config.mapping import (
    MAX_DAYS,
    CohortTable,
    Columns,
    Condition,
    FollowUp,
    Time,
    length_of_time,
)
from ehrpipe.durations import in_words, parse_days
from ehrpipe.errors import UsageError

BUILT_IN = {
    "mortality": {"name": "mortality", "outcome": "death"},
    "readmission": {"name": "readmission", "outcome": "next_visit", "horizons_days": ["30"]},
}
DEFAULT_HORIZONS_DAYS = (30, 90, 365)
MAX_HORIZONS = 100
MAX_OUTCOMES = 100
PRETRAINING = "pretraining"  # the runs of `pretrain` are filed under this name, as if of a task
MAX_TIMES_PER_STAY = 10_000

SomeSet = TypeVar("SomeSet", bound=CodeSet)


def _check_horizons(horizons: tuple[float, ...]) -> None:
    if min(horizons, default=1) <= 0:
        raise ValueError("horizons_days: each must be above 0, as in [6h, 30].")
    if max(horizons, default=0) > MAX_DAYS:
        raise ValueError(f"horizons_days: the limit is {MAX_DAYS:,} days. Shorten the horizon.")
    if len(horizons) > MAX_HORIZONS:
        raise ValueError(f"horizons_days: the limit is {MAX_HORIZONS} horizons. List fewer.")


@dataclass(frozen=True)
class Outcome(CodeSet):
    SHORTHAND: ClassVar[str] = "event"

    event: Literal["death", "next_visit", "code"] = "code"
    visit_kinds: tuple[str, ...] = ()
    any: tuple[str, ...] = ()  # other outcomes of the task, of which the first to occur counts
    recurrent: bool = False
    once_per: Literal["stay"] | None = None  # the risk ends with the stay's first, not the life's
    until: Literal["discharge"] | None = None
    horizons_days: tuple[float, ...] = ()  # in place of the task's

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_look_back()
        if (self.event != "code") + (not self.is_empty) + bool(self.any) != 1:
            raise ValueError(
                "give either `death`, `next_visit`, `any`, or `codes`, `prefixes` or a `code_list`."
            )
        if self.visit_kinds and self.event != "next_visit":
            raise ValueError("visit_kinds: applies only with `event: next_visit`.")
        if self.recurrent and self.event == "death":
            raise ValueError("recurrent: death does not recur. Remove this key.")
        if self.once_per and self.recurrent:
            raise ValueError("once_per: contradicts `recurrent: true`. Remove one of the two.")
        if self.once_per and not self._can_recur_in_stay:
            raise ValueError("once_per: applies only to codes, `visit_kinds` and `any`.")
        _check_horizons(self.horizons_days)

    @property
    def _can_recur_in_stay(self) -> bool:
        return self.event == "code" or bool(self.visit_kinds)

    def as_part_of(self, whole: "Outcome") -> "Outcome":
        """What an `any` says of recurring and of discharge goes for its parts."""
        part = replace(self, until=self.until or whole.until, horizons_days=())
        if whole.once_per and self._can_recur_in_stay:
            return replace(part, once_per=whole.once_per, recurrent=False)
        if whole.recurrent and self.event != "death":
            return replace(part, once_per=None, recurrent=True)
        return part


def time_into_stay(text: str) -> timedelta:
    return length_of_time(text, "after_visit_start")


@dataclass(frozen=True)
class Landmarks:
    """When predictions are made. With no key given, at the end of every visit."""

    SHORTHAND: ClassVar[str] = "at"

    at: Literal["visit_end"] | None = None
    after_visit_start: tuple[str, ...] = ()
    first: CodeSet | None = None
    washout_days: float = 0
    every: str | None = None  # through each stay, from its start
    # The rest describe the user's own table, as the keys of any mapped table do.
    file: tuple[str, ...] = ()
    query: str | None = None
    time: Time | None = None
    subject_id: Columns = ()
    where: dict[str, Condition] = field(default_factory=dict)

    def __post_init__(self) -> None:
        has_table = bool(self.file or self.query)
        if sum(map(bool, (self.at, self.every, self.after_visit_start, self.first, has_table))) > 1:
            raise ValueError(
                "give one of visit_end, `every`, `after_visit_start`, `first` and `file`."
            )
        # A bare number is refused: it would be read as days where hours are mostly meant.
        if self.every is not None and length_of_time(self.every, "every") < timedelta(minutes=1):
            raise ValueError("every: must be at least a minute, as in 1h.")
        if self.first is not None and self.first.is_empty:
            raise ValueError("first: give `codes`, `prefixes` or a `code_list`.")
        if self.first:
            self.first.refuse_look_back()
        if not 0 <= self.washout_days <= MAX_DAYS:
            raise ValueError(f"washout_days: must be between 0 and {MAX_DAYS:,}.")
        if has_table and self.time is None:
            raise ValueError("time: name the column that holds the prediction time.")
        if not has_table and (self.time or self.subject_id or self.where):
            raise ValueError("file: name the table that lists the prediction times.")
        if len(self.after_visit_start) > MAX_TIMES_PER_STAY:
            raise ValueError(f"after_visit_start: list at most {MAX_TIMES_PER_STAY:,} times.")
        for text in self.after_visit_start:
            time_into_stay(text)

    @property
    def kind(self) -> Literal["visit_end", "every", "after_visit_start", "first", "table"]:
        if self.every:
            return "every"
        if self.after_visit_start:
            return "after_visit_start"
        if self.first:
            return "first"
        return "table" if self.time else "visit_end"

    @property
    def count_from_visit_start(self) -> bool:
        return self.kind in ("every", "after_visit_start")

    @property
    def times_into_stay(self) -> list[timedelta]:
        return sorted(set(map(time_into_stay, self.after_visit_start)))

    @property
    def every_days(self) -> float | None:
        return parse_days(self.every) if self.every else None

    def table(self, source_subject_id: Columns) -> CohortTable | None:
        if self.time is None:
            return None
        # OHDSI cohorts and MEDS label files say `subject_id`, whatever the other tables say.
        subject_id = self.subject_id or tuple(dict.fromkeys((*source_subject_id, "subject_id")))
        return CohortTable(
            file=self.file,
            query=self.query,
            subject_id=subject_id,
            where=self.where,
            time=self.time,
        )


@dataclass(frozen=True)
class Eligibility:
    """Conditions on what is known at a landmark. None of them can see later visits."""

    min_age: int | None = None
    max_age: int | None = None
    visit_kinds: tuple[str, ...] = ()
    nth_visit: int | None = None
    from_visit: int | None = None
    with_codes: tuple[CodeSet, ...] = ()  # each of them
    without_codes: tuple[CodeSet, ...] = ()  # none of them

    def __post_init__(self) -> None:
        for name in ("nth_visit", "from_visit"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name}: the first visit is 1.")
        for name in ("with_codes", "without_codes"):
            if any(codes.is_empty for codes in getattr(self, name)):
                raise ValueError(f"{name}: give `codes`, `prefixes` or a `code_list`.")


@dataclass(frozen=True)
class Task:
    name: str
    outcome: Outcome | None = None
    horizons_days: tuple[float, ...] = ()
    gap_days: float = 0
    eligibility: Eligibility = Eligibility()
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    landmarks: Landmarks = field(default_factory=Landmarks)

    def __post_init__(self) -> None:
        if (self.outcome is None) == (not self.outcomes):
            raise ValueError("outcome: give either one `outcome`, or several under `outcomes`.")
        if self.gap_days < 0:
            raise ValueError("gap_days: cannot be negative.")
        _check_horizons(self.horizons_days)
        _check_horizons(self.all_horizons)
        if self.gap_days >= self.all_horizons[0]:
            raise ValueError("horizons_days: each must be above 0 and longer than `gap_days`.")
        if len(self.outcomes) > MAX_OUTCOMES:
            raise ValueError(f"outcomes: the limit is {MAX_OUTCOMES} outcomes. List fewer.")
        self._check_outcomes()

    def _check_outcomes(self) -> None:
        key = "outcomes" if self.outcomes else "outcome"
        for name, outcome in self.all_outcomes.items():
            # A name becomes a folder of the MEDS export.
            if self.outcomes and not re.fullmatch(r"\w[\w -]{0,99}", name):
                raise ValueError(f'outcomes: "{name}" cannot name an outcome. Use plain words.')
            for member in outcome.any:
                if member not in self.outcomes:
                    remedy = suggestion(member, self.outcomes) or "Define it under `outcomes`."
                    raise ValueError(
                        f'{key}: `any` of "{name}" names "{member}", which is no outcome of this '
                        f"task. {remedy}"
                    )
            if (outcome.until or outcome.once_per) and self.landmarks.kind == "visit_end":
                rule = "lasts until discharge" if outcome.until else "counts once per stay"
                raise ValueError(
                    f'{key}: "{name}" {rule}, but predictions are made at '
                    "discharge. Set task.landmarks, as in {every: 6h}."
                )
        try:
            TopologicalSorter({name: o.any for name, o in self.outcomes.items()}).prepare()
        except CycleError as error:
            name = error.args[1][0]
            raise ValueError(f'outcomes: `any` of "{name}" leads back to itself.') from None

    @property
    def all_outcomes(self) -> dict[str, Outcome]:
        """In the order of the label columns. A lone `outcome` goes by the task's name."""
        return {self.name: self.outcome} if self.outcome else self.outcomes

    @property
    def outcome_names(self) -> tuple[str, ...]:
        return tuple(self.all_outcomes)

    @property
    def outcome_horizons(self) -> tuple[tuple[float, ...], ...]:
        """By outcome, rising."""
        own = (outcome.horizons_days for outcome in self.all_outcomes.values())
        shared = self.horizons_days or DEFAULT_HORIZONS_DAYS
        return tuple(tuple(sorted(set(days or shared))) for days in own)

    def horizons_of(self, name: str) -> tuple[float, ...]:
        return self.outcome_horizons[self.outcome_names.index(name)]

    @property
    def all_horizons(self) -> tuple[float, ...]:
        """Those of any outcome, rising. Scores have a column for each."""
        return tuple(sorted({days for own in self.outcome_horizons for days in own}))

    def with_changed_sets(self, changes: Callable[[str, CodeSet], dict[str, Any]]) -> "Task":
        """`changes` gives new fields for a set of codes, from its key in the config and itself."""

        def changed(key: str, codes: SomeSet) -> SomeSet:
            new = {} if codes.is_empty else changes(f"task.{key}", codes)
            return replace(codes, **new) if new else codes

        def each(key: str, sets: tuple[CodeSet, ...]) -> tuple[CodeSet, ...]:
            keys = [f"{key}.{n + 1}" for n in range(len(sets))] if len(sets) > 1 else [key]
            return tuple(map(changed, keys, sets))

        first, rules = self.landmarks.first, self.eligibility
        return replace(
            self,
            landmarks=replace(self.landmarks, first=first and changed("landmarks.first", first)),
            eligibility=replace(
                rules,
                with_codes=each("eligibility.with_codes", rules.with_codes),
                without_codes=each("eligibility.without_codes", rules.without_codes),
            ),
            outcome=self.outcome and changed("outcome", self.outcome),
            outcomes={name: changed(f"outcomes.{name}", o) for name, o in self.outcomes.items()},
        )

    @property
    def code_sets(self) -> dict[str, CodeSet]:
        """Every set of codes, under its key in the config."""
        found: dict[str, CodeSet] = {}

        def note(key: str, codes: CodeSet) -> dict[str, Any]:
            found[key] = codes
            return {}

        self.with_changed_sets(note)
        return found

    def parts(self, name: str) -> list[Outcome]:
        """The plain outcomes behind a name. Those of an `any` inherit what it says."""
        found: dict[Outcome, None] = {}
        waiting, seen = [replace(self.all_outcomes[name], horizons_days=())], set[Outcome]()
        while waiting:
            outcome = waiting.pop(0)
            if outcome in seen:
                continue
            seen.add(outcome)
            if not outcome.any:
                found[outcome] = None
            waiting += [self.outcomes[other].as_part_of(outcome) for other in outcome.any]
        return list(found)

    def _cause_names(self, name: str) -> tuple[str, ...]:
        """Death, and with `until` discharge, compete with an outcome that does not include them."""
        parts = self.parts(name)
        deaths = [part for part in parts if part.event == "death"]
        if any(not part.until for part in deaths):
            return ("death" if parts == deaths else f"outcome {name}",)
        if all(part.until for part in parts):
            return f"outcome {name}", "discharge" if deaths else "death or discharge"
        return f"outcome {name}", "death after discharge" if deaths else "death"

    @property
    def cause_names(self) -> tuple[tuple[str, ...], ...]:
        """For each outcome: itself, then what competes with it. Equal names are the same event."""
        return tuple(map(self._cause_names, self.all_outcomes))

    @property
    def outcome_causes(self) -> tuple[int, ...]:
        return tuple(map(len, self.cause_names))

    def within(self, follow_up: FollowUp) -> "Task":
        """Default horizons are cut to what the source supports; stated ones are refused.

        The task's `horizons_days` become those of all outcomes, each of which keeps its own.
        """
        limit = follow_up.days_after_landmark or MAX_DAYS
        defaults = tuple(days for days in DEFAULT_HORIZONS_DAYS if days <= limit) or (limit,)
        shared = self.horizons_days or defaults
        for name, outcome in self.all_outcomes.items():
            if (longest := max(outcome.horizons_days or shared)) > limit:
                own = f"outcomes.{name}." if self.outcomes else "outcome."
                raise UsageError(
                    f"task.{own if outcome.horizons_days else ''}horizons_days: "
                    f"{in_words(longest)} is more than the {limit} days of follow-up that the "
                    "source assures. Shorten the horizon, or correct source.follow_up_ends."
                )
        if self.gap_days >= limit:
            raise UsageError(
                f"task.gap_days: covers all the {limit} days of follow-up that the source assures. "
                "Shorten the gap, or correct source.follow_up_ends."
            )
        task = replace(self, horizons_days=shared)
        union = task.all_horizons
        outcomes = {
            name: replace(self.all_outcomes[name], horizons_days=() if days == union else days)
            for name, days in zip(self.outcome_names, task.outcome_horizons, strict=True)
        }
        if self.outcome:
            return replace(self, horizons_days=union, outcome=outcomes[self.name])
        return replace(self, horizons_days=union, outcomes=outcomes)
