"""What is predicted, for whom, and how far ahead."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from ehrpipe.config.mapping import FollowUp
from ehrpipe.errors import UsageError

BUILT_IN = {
    "mortality": {"name": "mortality", "outcome": "death"},
    "readmission": {"name": "readmission", "outcome": "next_visit", "horizons_days": ["30"]},
}
DEFAULT_HORIZONS_DAYS = (30, 90, 365)


@dataclass(frozen=True)
class CodeSet:
    SHORTHAND: ClassVar[str] = "codes"

    codes: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    code_list: str | None = None  # read into `codes` when the task is loaded

    @property
    def is_empty(self) -> bool:
        return not (self.codes or self.prefixes or self.code_list)


@dataclass(frozen=True)
class Outcome(CodeSet):
    SHORTHAND: ClassVar[str] = "event"

    event: Literal["death", "next_visit", "code"] = "code"
    visit_kinds: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.is_empty == (self.event == "code"):
            raise ValueError(
                "give either `death`, `next_visit`, or `codes`, `prefixes` or a `code_list`."
            )
        if self.visit_kinds and self.event != "next_visit":
            raise ValueError("visit_kinds: applies only with `event: next_visit`.")


@dataclass(frozen=True)
class Eligibility:
    """Conditions on what is known at a landmark. None of them can see later visits."""

    min_age: int | None = None
    max_age: int | None = None
    visit_kinds: tuple[str, ...] = ()
    nth_visit: int | None = None
    from_visit: int | None = None
    with_codes: CodeSet | None = None
    without_codes: CodeSet | None = None

    def __post_init__(self) -> None:
        for name in ("nth_visit", "from_visit"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValueError(f"{name}: the first visit is 1.")
        for name in ("with_codes", "without_codes"):
            if getattr(self, name) is not None and getattr(self, name).is_empty:
                raise ValueError(f"{name}: give `codes`, `prefixes` or a `code_list`.")


@dataclass(frozen=True)
class Task:
    name: str
    outcome: Outcome
    horizons_days: tuple[int, ...] = ()
    gap_days: int = 0
    eligibility: Eligibility = Eligibility()

    def __post_init__(self) -> None:
        if self.gap_days < 0:
            raise ValueError("gap_days: cannot be negative.")
        if self.gap_days >= min(self.horizons_days or DEFAULT_HORIZONS_DAYS):
            raise ValueError("horizons_days: each must be above 0 and longer than `gap_days`.")

    @property
    def causes(self) -> int:
        """Death competes with every other outcome."""
        return 1 if self.outcome.event == "death" else 2

    def within(self, follow_up: FollowUp) -> "Task":
        """Default horizons are cut to what the source supports; stated ones are refused."""
        limit = follow_up.days_after_landmark
        horizons = tuple(sorted(set(self.horizons_days or DEFAULT_HORIZONS_DAYS)))
        if limit is not None and horizons[-1] > limit:
            if self.horizons_days:
                raise UsageError(
                    f"task.horizons_days: {horizons[-1]} days is more than the {limit} days of "
                    "follow-up that the source assures. Shorten the horizon, or correct "
                    "source.follow_up_ends."
                )
            horizons = tuple(days for days in horizons if days <= limit) or (limit,)
        return replace(self, horizons_days=horizons)
