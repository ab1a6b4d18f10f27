"""The summary of a command: the one document behind summary.json, the report and the terminal."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import ehrpipe
from ehrpipe.config.settings import Config
from ehrpipe.results.wording import describe_landmarks, describe_task
from ehrpipe.store.documents import FORMAT_VERSION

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
    message: str | None = None
    run: str
    command: str
    ehrpipe: str
    finished: str | None = None
    preset: str | None
    task: Json
    max_length: int
    min_count: int = 1  # of the report; the summary itself hides nothing
    stages: dict[str, str] = field(default_factory=dict)
    reruns: dict[str, Json] = field(default_factory=dict)

    # The delivery
    subjects: int | None = None
    deaths: int | None = None
    visits: int | None = None
    tokens: int | None = None
    ledger: dict[str, Json] = field(default_factory=dict)
    rows: dict[str, int] | None = None  # read and kept; a file of several tables counts once
    checks: list[Json] = field(default_factory=list)
    files: dict[str, str] | None = None
    unread_files: list[str] | None = None
    queries: list[str] | None = None  # the tables that are a query's result
    partitions: int | None = None
    drift_accepted: bool | None = None
    vocabulary: int | None = None
    day_visits: int | None = None
    histograms: Json | None = None

    # The cohort
    landmarks: int | None = None
    outcomes: int | None = None
    follow_up: str | None = None
    attrition: list[Json] | None = None
    cohort: Json | None = None
    incidence: Json | None = None  # of the first outcome
    by_outcome: list[Json] | None = None  # each one's own exclusions, counts and incidence
    validation: str | None = None  # what the figures on `held_out` are a test of

    # The model
    metrics: Json = field(default_factory=dict)
    model: Json | None = None

    # `evaluate` and `recalibrate`: from (a time), learnt_from (landmarks, if known) and warnings
    evaluated: Json | None = None

    # `predict` alone
    scored: int | None = None
    as_of: str | None = None  # a worklist's time, on the data's own clock
    scores_from_run: str | None = None
    written: dict[str, list[str]] | None = None  # the digests that our files may have

    @classmethod
    def begin(cls, run_id: str, command: str, config: Config) -> "Summary":
        task = config.task
        return cls(
            run=run_id,
            command=command,
            ehrpipe=ehrpipe.__version__,
            preset=config.preset,
            task={
                "name": task.name,
                "outcome": describe_task(task),
                "outcomes": list(task.outcome_names),
                "landmarks": describe_landmarks(task.landmarks),
                "at_visit_ends": task.landmarks.kind == "visit_end",
                "horizons_days": list(task.horizons_days),
            },
            max_length=config.model.max_length,
            min_count=config.report.min_count,
        )

    @classmethod
    def from_dict(cls, document: Json) -> "Summary":
        """Format 1 has no verdict, and there a run passed only if its data did."""
        verdict: Json = {"verdict": "passed" if document["status"] == "passed" else None}
        return cls(**verdict | document)

    def on_data_of(self, prepared: "Summary") -> "Summary":
        """This command, with all that an earlier one found out about the data."""
        own: tuple[str, ...] = ("format_version", "run", "command", "ehrpipe", "metrics", "model")
        own += ("max_length", "min_count")
        return replace(prepared, **{name: getattr(self, name) for name in own})

    @property
    def as_of_in_words(self) -> str | None:
        return self.as_of and f"The worklist is as of {self.as_of[:16].replace('T', ' ')}."

    def to_dict(self) -> Json:
        return dict(vars(self))


def by_outcome(metrics: Mapping[str, Any]) -> Json:
    """Format 1 has one outcome, with no name, and its metrics stand at the top."""
    outcomes: Json = metrics.get("outcomes") or {"": metrics}
    return outcomes
