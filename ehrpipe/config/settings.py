"""Every section of ehrpipe.yaml."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime, time
from typing import Any, Literal

from ehrpipe.config.convert import require_at_least, suggestion
from ehrpipe.config.mapping import Source, require_date, require_lengths
from ehrpipe.config.model import ModelSettings, TrainingSettings, network_settings
from ehrpipe.config.task import PRETRAINING, Outcome, Task
from ehrpipe.errors import UsageError
from ehrpipe.tensors.vocabulary import MIN_SUBJECTS

MOST_FOLDS = 50
INDICES = ("charlson", "charlson_age", "elixhauser")  # scores that are worked out from the codes


def _require_shares(section: object, *names: str) -> None:
    for name in names:
        if not 0 <= (getattr(section, name) or 0) <= 1:
            raise ValueError(f"{name}: must be a share between 0 and 1.")


@dataclass(frozen=True)
class SplitSettings:
    seed: int = 0
    tuning: float = 0.15
    held_out: float = 0.15
    held_out_from: str | None = None
    held_out_where: dict[str, tuple[str, ...]] = field(default_factory=dict)
    by: str | None = None
    folds: int | None = None

    def __post_init__(self) -> None:
        if min(self.tuning, self.held_out) < 0 or self.tuning + self.held_out >= 1:
            raise ValueError("`tuning` and `held_out` are shares, and must leave some for train.")
        if self.held_out_from and self.held_out_where:
            raise ValueError("give `held_out_from` or `held_out_where`, not both.")
        if self.folds is not None and not 2 <= self.folds <= MOST_FOLDS:
            raise ValueError(f"folds: must be between 2 and {MOST_FOLDS}. 5 is usual.")
        if self.folds and (self.held_out_from or self.held_out_where):
            raise ValueError(
                "folds: holds every subject out once, so leave out `held_out_from` and "
                "`held_out_where`. For folds of whole sites, give `by`."
            )
        if not all(self.held_out_where.values()):
            raise ValueError("held_out_where: list the values to hold out, as in {site: [B]}.")
        if self.held_out_from is not None:
            require_date(self.held_out_from, "held_out_from: ")
        if self.cut == datetime.min:
            raise ValueError("held_out_from: leaves nothing before it. Give a later date.")

    @property
    def cut(self) -> datetime | None:
        """The first instant that is held out."""
        if self.held_out_from is None:
            return None
        return datetime.combine(date.fromisoformat(self.held_out_from), time.min)

    @property
    def is_random(self) -> bool:
        return not (self.held_out_from or self.held_out_where or self.by or self.folds)


@dataclass(frozen=True)
class InputSettings:
    step_days: float | None = None  # the grid on which a stay is cut; by default the task's `every`
    exclude: tuple[str, ...] = ()  # `age`, `sex` and codes that no member may read

    def __post_init__(self) -> None:
        require_lengths(self, "step_days")


@dataclass(frozen=True)
class VocabularySettings:
    from_: str | None = None
    min_count: int = 1
    value_bins: int = 5
    min_subjects: int = MIN_SUBJECTS  # what fewer subjects of `train` have is left out of the model

    def __post_init__(self) -> None:
        require_at_least(1, self, "min_count", "value_bins", "min_subjects")


@dataclass(frozen=True)
class Threshold:
    """The shares of failing rows above which a check warns and fails. 1 means never."""

    warn: float | None = None
    fail: float | None = None

    def __post_init__(self) -> None:
        _require_shares(self, "warn", "fail")


@dataclass(frozen=True)
class Range:
    min: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Expectation:
    table: Literal["subjects", "visits", "events", "tokens", "labels"]
    type: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str | None = None
    severity: Literal["warn", "fail"] = "fail"


@dataclass(frozen=True)
class ValidationSettings:
    max_faulty_share: float = 0.01
    max_age: int = 120
    value_ranges: dict[str, Range] = field(default_factory=dict)
    thresholds: dict[str, Threshold] = field(default_factory=dict)
    expectations: tuple[Expectation, ...] = ()

    def __post_init__(self) -> None:
        _require_shares(self, "max_faulty_share")


@dataclass(frozen=True)
class EvaluationSettings:
    baselines: bool = True
    thresholds: tuple[float, ...] = ()
    groups: tuple[str, ...] = ()
    compare: tuple[str, ...] = ()
    silence_days: float | None = None  # after an alert; None allows one alert a stay

    def __post_init__(self) -> None:
        require_lengths(self, "silence_days")
        if not all(0 < threshold < 1 for threshold in self.thresholds):
            raise ValueError("thresholds: must be risks between 0 and 1. Write 20% as 0.2.")
        if len(self.thresholds) > 100:
            raise ValueError("thresholds: give at most 100. The decision curve shows the rest.")


@dataclass(frozen=True)
class ReportSettings:
    min_count: int = 1

    def __post_init__(self) -> None:
        if self.min_count < 1:
            raise ValueError("min_count: must be at least 1, which hides nothing. 11 is usual.")


@dataclass(frozen=True)
class ScoringSettings:
    model: str | None = None
    promotion: Literal["unless_worse", "if_not_worse", "always", "manual"] = "unless_worse"
    promotion_margin: float = 0.02

    def __post_init__(self) -> None:
        if not 0 <= self.promotion_margin <= 1:
            raise ValueError("promotion_margin: must be between 0 and 1. Try 0.02.")


@dataclass(frozen=True)
class ExecutionSettings:
    partitions: int | None = None
    workers: int | None = None
    dask_address: str | None = None
    gpus: int = 1

    def __post_init__(self) -> None:
        if self.partitions is not None and not 1 <= self.partitions <= 512:
            raise ValueError("partitions: must be between 1 and 512.")
        require_at_least(1, self, "workers", "gpus")


@dataclass(frozen=True)
class OutputSettings:
    shared_with_group: bool | None = None  # None leaves an existing folder as it is
    wait_seconds: float = 0
    keep_runs: int | None = None  # None keeps all
    keep_issued: bool = True  # false for experiments, whose scores the monitor must not judge
    keep_issued_days: float | None = None  # of issued scores and lists; None keeps all

    def __post_init__(self) -> None:
        require_at_least(1, self, "keep_runs")
        require_lengths(self, "keep_issued_days")


@dataclass(frozen=True)
class Config:
    source: Source
    task: Task
    preset: str | None = None
    splits: SplitSettings = field(default_factory=SplitSettings)
    inputs: InputSettings = field(default_factory=InputSettings)
    vocabulary: VocabularySettings = field(default_factory=VocabularySettings)
    validation: ValidationSettings = field(default_factory=ValidationSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    scoring: ScoringSettings = field(default_factory=ScoringSettings)
    execution: ExecutionSettings = field(default_factory=ExecutionSettings)
    output: OutputSettings = field(default_factory=OutputSettings)

    def __post_init__(self) -> None:
        network_settings(self.model, self.training)  # refuses settings that exclude each other
        table = self.task.landmarks.table(self.source.subject_id)
        if table and "landmarks" in self.source.events:
            raise ValueError('source: the cohort table is called "landmarks". Rename that block.')
        object.__setattr__(self, "source", replace(self.source, landmarks=table))
        known = self.source.attributes
        named = {
            "splits": (*self.splits.held_out_where, *filter(None, [self.splits.by])),
            "evaluation": self.evaluation.groups,
            "evaluation.compare": self.evaluation.compare,
        }
        for section, name in ((key, name) for key, names in named.items() for name in names):
            choices = (*known, *INDICES) if section == "evaluation.compare" else known
            if name not in choices:
                remedy = suggestion(name, choices) or (
                    "List that column in source.subjects.attributes or source.visits.attributes."
                )
                raise ValueError(f'{section}: "{name}" is no attribute. {remedy}')

    @property
    def compares_indices(self) -> bool:
        """An attribute of the same name takes an index's place."""
        return not set(self.evaluation.compare) <= set(self.source.attributes)

    @property
    def network(self) -> ModelSettings:
        """`model`, with the attention that any pretraining objective calls for."""
        return network_settings(self.model, self.training)

    @property
    def step_days(self) -> float | None:
        """The grid on which stays are cut into steps. With None, a stay is one step."""
        return self.inputs.step_days or self.task.landmarks.every_days

    def for_pretraining(self) -> "Config":
        """Of the task it keeps only the grid. A run is filed by its task, so one stands in."""
        if self.training.pretraining_epochs == 0:
            raise UsageError(
                "training.pretraining_epochs: 0 turns pretraining off. Leave it out, or give more."
            )
        task = Task(PRETRAINING, Outcome(event="death"), horizons_days=(1,))
        return replace(self, task=task, inputs=replace(self.inputs, step_days=self.step_days))
