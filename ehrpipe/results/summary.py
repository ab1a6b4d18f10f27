"""The summary of a command: the one document behind summary.json, the report and the terminal."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import ehrpipe
from ehrpipe.config.settings import Config
from ehrpipe.facts import (
    AttritionStep,
    Check,
    CodeSetMatches,
    Count,
    Evaluated,
    Histogram,
    Metrics,
    ModelFacts,
    OutcomeCohort,
    Pretraining,
    Private,
    Rerun,
    Rows,
    Split,
    TableRows,
    TaskInWords,
)
from ehrpipe.results.wording import describe_eligibility, describe_landmarks, describe_task
from ehrpipe.store.documents import FORMAT_VERSION
from ehrpipe.store.upgrade.old_summaries import upgraded_summary

# How the command ended. A run stays `unfinished` while it trains, and for ever if it is killed.
Status = Literal["passed", "failed", "interrupted", "unfinished"]
Verdict = Literal["passed", "failed"]
Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A part stays None where the command did not get far enough to make it."""

    format_version: int = FORMAT_VERSION
    status: Status = "unfinished"
    verdict: Verdict | None = None  # on the data; None if the command stopped before that
    message: Private | None = None
    run: str
    command: str
    ehrpipe: str
    finished: str | None = None
    preset: str | None
    task: TaskInWords
    max_length: int
    min_count: int = 1  # of the report; the summary itself hides nothing
    stages: dict[str, str] = field(default_factory=dict)
    reruns: dict[str, Rerun] = field(default_factory=dict)

    # The delivery
    subjects: Count | None = None
    deaths: Count | None = None
    visits: Count | None = None
    tokens: Count | None = None
    ledger: dict[str, TableRows] = field(default_factory=dict)
    rows: Rows | None = None  # read and kept; a file of several tables counts once
    checks: list[Check] = field(default_factory=list)
    files: dict[str, str] | None = None
    unread_files: list[str] | None = None
    queries: list[str] | None = None  # the tables that are a query's result
    partitions: int | None = None
    drift_accepted: bool | None = None
    vocabulary: int | None = None
    day_visits: Count | None = None
    histograms: dict[str, Histogram] | None = None

    # The cohort
    landmarks: Count | None = None
    outcomes: Count | None = None
    follow_up: str | None = None
    attrition: list[AttritionStep] | None = None
    code_sets: list[CodeSetMatches] | None = None
    cohort: dict[str, Split] | None = None
    by_outcome: list[OutcomeCohort] | None = None  # each one's own exclusions, counts and incidence
    validation: str | None = None  # what the figures on `held_out` are a test of
    folds: int | None = None  # with these, every subject is held out once, and the figures pooled

    # The model
    metrics: Metrics = field(default_factory=Metrics)
    model: ModelFacts | None = None
    pretraining: Pretraining | None = None  # of `pretrain`; a model has its own
    evaluated: Evaluated | None = None  # by `evaluate` and `recalibrate`

    # `predict` alone
    scored: Count | None = None
    as_of: str | None = None  # a worklist's time, on the data's own clock
    scores_from_run: str | None = None
    written: dict[str, list[str]] | None = None  # the digests that our files may have

    @classmethod
    def begin(cls, run_id: str, command: str, config: Config) -> "Summary":
        task = config.task
        words: TaskInWords = {
            "name": task.name,
            "outcome": describe_task(task),
            "outcomes": list(task.outcome_names),
            "landmarks": describe_landmarks(task.landmarks),
            "at_visit_ends": task.landmarks.kind == "visit_end",
            "horizons_days": list(task.all_horizons),
        }
        if who := describe_eligibility(task):
            words["who"] = who
        if config.inputs.exclude:
            words["excluded"] = list(config.inputs.exclude)
        if config.step_days:
            words["step_days"] = config.step_days
        if len(set(task.outcome_horizons)) > 1:
            own = map(list, task.outcome_horizons)
            words["outcome_horizons"] = dict(zip(task.outcome_names, own, strict=True))
        return cls(
            run=run_id,
            command=command,
            ehrpipe=ehrpipe.__version__,
            preset=config.preset,
            task=words,
            max_length=config.model.max_length,
            min_count=config.report.min_count,
            folds=config.splits.folds,
        )

    @classmethod
    def from_dict(cls, document: Json) -> "Summary":
        return cls(**upgraded_summary(document))

    def on_data_of(self, prepared: "Summary") -> "Summary":
        """This command, with all that an earlier one found out about the data."""
        own: tuple[str, ...] = ("format_version", "run", "command", "ehrpipe", "metrics", "model")
        own += ("max_length", "min_count")
        return replace(prepared, **{name: getattr(self, name) for name in own})

    def on_rows_of(self, prepared: "Summary") -> "Summary":
        """As `on_data_of`, but with nothing of that run's task."""
        own: tuple[str, ...] = (
            "task",
            "landmarks",
            "outcomes",
            "follow_up",
            "attrition",
            "code_sets",
            "cohort",
            "by_outcome",
        )
        own += ("validation", "drift_accepted", "pretraining")
        return replace(self.on_data_of(prepared), **{name: getattr(self, name) for name in own})

    @property
    def as_of_in_words(self) -> str | None:
        return self.as_of and f"The worklist is as of {self.as_of[:16].replace('T', ' ')}."

    @property
    def totals(self) -> dict[str, int]:
        """For a reader. Inside stays, one episode is the outcome of many landmarks."""
        names = ("subjects", "deaths", "visits", "tokens", "landmarks", "outcomes")
        found = {name: n for name in names if (n := getattr(self, name)) is not None}
        if self.cohort and "episodes" in (everyone := self.cohort["all"]):
            found.pop("outcomes", None)
            found |= {"stays": everyone["stays"], "episodes": everyone["episodes"]}
        return found

    def to_dict(self) -> Json:
        return dict(vars(self))
