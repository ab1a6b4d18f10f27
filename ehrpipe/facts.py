"""The parts of a summary. They are plain JSON, so they are stored and shown with no conversion.

`report.min_count` goes by these types: it rounds every `Count`, withholds all `Private` text, and
shows no key that is not declared here. So give a count its own key, and keep it out of sentences.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict

Count = Annotated[int, "of patients, or of what belongs to them"]
Private = Annotated[str, "may hold a count, a rare code or a year"]


class Rerun(TypedDict):
    """How many parts of a stage ran or were reused, and why any ran."""

    ran: int
    cached: int
    why: list[str]


# The delivery

# Each is a value and how often it occurs, in order of value.
Histogram = Sequence[Sequence[Count]]


class Rows(TypedDict):
    read: Count
    kept: Count


class TableRows(Rows):
    set_aside: dict[str, Count]  # by reason


class Check(TypedDict):
    name: str
    status: str
    failed: Count
    total: Count
    unit: str
    category: str
    table: str | None
    title: str
    detail: Private
    remedy: str
    warn_above: float | None
    fail_above: float | None


# The task and its cohort


class TaskInWords(TypedDict):
    name: str
    outcome: str  # describes all of them
    outcomes: list[str]
    landmarks: str
    at_visit_ends: bool
    who: NotRequired[list[str]]  # the rules of eligibility on age and on codes
    excluded: NotRequired[list[str]]  # `inputs.exclude`
    step_days: NotRequired[float]  # the grid on which stays are cut, if there is one
    horizons_days: list[float]  # of any outcome
    outcome_horizons: NotRequired[dict[str, list[float]]]  # by outcome, where they differ


class EntryMatches(TypedDict):
    entry: str
    subjects: Count  # of the delivery


class CodeSetMatches(TypedDict):
    place: str  # in the config
    name: str | None
    entries: list[EntryMatches]


class Size(TypedDict):
    landmarks: Count
    subjects: Count


class InStays(TypedDict, total=False):
    """Where landmarks lie inside stays. An episode is an occurrence that some of them precede."""

    stays: Count
    episodes: Count


class AttritionStep(Size):
    rule: str
    subjects_removed: Count
    landmarks_removed: Count


class Split(Size, InStays):
    female: Count
    median_age: float | None
    median_visits_so_far: float | None
    outcomes: Count
    competing: Count
    censored_early: Count


class Incidence(TypedDict):
    days: list[float]
    at_risk: list[Count]
    outcome: NotRequired[list[float]]
    competing: NotRequired[list[float]]


class OutcomeCohort(TypedDict):
    name: str
    description: str
    competing: str | None
    attrition: list[AttritionStep]  # empty for a task's only outcome
    cohort: dict[str, Split]
    incidence: Incidence


# The metrics, which docs/evaluation.md and docs/report.md explain


class Estimate(TypedDict):
    value: float
    low: float
    high: float


End = Literal["value", "low", "high"]
Standing = Literal["better", "worse", "no clear difference"]  # of the model, against a rival
MetricKey = Literal[
    "concordance", "auc", "brier", "brier_skill", "observed_expected", "calibration_slope"
]


class Scored(InStays):
    """A metric that the data cannot support is None, and `note` says why."""

    events: Count
    note: str | None
    concordance: Estimate | None
    auc: Estimate | None
    brier: Estimate | None
    brier_skill: Estimate | None
    observed_expected: Estimate | None
    calibration_slope: Estimate | None


class Group(Scored):
    name: str
    landmarks: Count


class Subgroup(Group):
    """Its name is a value of one of the user's own columns."""

    subjects: Count


class CalibrationPoint(TypedDict):
    predicted: float
    observed: float
    landmarks: Count


class Compared(TypedDict):
    """A rival's own figures. A difference is the model's figure less the rival's."""

    name: str
    note: str | None
    auc: Estimate | None
    brier: Estimate | None
    auc_difference: Estimate | None
    brier_difference: Estimate | None
    verdict: Standing | None


class ComparedModel(Compared):
    observed_expected: Estimate | None


class Threshold(TypedDict):
    threshold: float
    alerts: Count
    events: Count
    note: NotRequired[str]  # where a report hides the rest
    alerted: Estimate | None
    sensitivity: Estimate | None
    specificity: Estimate | None
    ppv: Estimate | None
    net_benefit: Estimate | None
    net_benefit_of_all: Estimate | None


class AsRisk(TypedDict, total=False):
    """Of an existing score that lies between 0 and 1, on the landmarks that have it."""

    observed_expected: Estimate | None
    calibration_slope: Estimate | None
    calibration: list[CalibrationPoint]
    decision_curve: list[Threshold]
    model_decision_curve: list[Threshold]


class ComparedScore(Compared, InStays, AsRisk):
    landmarks: Count
    events: Count
    missing: Count
    unreadable: Count
    placeholders: list[str]
    model_auc: Estimate | None
    model_brier: Estimate | None


class AlarmFigures(TypedDict):
    threshold: float
    alerts: Count
    right_alerts: Count
    stays_alerted: Count
    episodes_caught: Count
    note: NotRequired[str]  # where a report hides the rest
    alerts_per_100_days: Estimate | None
    caught: Estimate | None  # a share of the episodes
    right: Estimate | None  # a share of the alerts
    lead_days: Estimate | None  # the median


class Alarm(AlarmFigures):
    clock: AlarmFigures | None  # time in the stay alone, set to ring about as often
    caught_difference: Estimate | None


class Alarms(TypedDict):
    silence_days: float | None  # None for one alert a stay
    stays: Count
    episodes: Count
    patient_days: Count
    thresholds: list[Alarm]


class ExtraFigures(TypedDict, total=False):
    alarms: Alarms
    periods: list[Group]
    thresholds: list[Threshold]
    decision_curve: list[Threshold]
    subgroups: dict[str, list[Subgroup]]  # by attribute
    scores: list[ComparedScore]


class Horizon(Scored, ExtraFigures):
    days: float
    calibration: list[CalibrationPoint]
    groups: list[Group]
    members: list[ComparedModel]
    baselines: list[ComparedModel]


class Followed(Size, InStays):
    events: Count


class RiskGroup(Followed):
    predicted: float
    at_risk: list[Count]
    observed: list[Estimate | None]


class RiskGroups(TypedDict):
    horizon_days: float
    days: list[float]
    groups: list[RiskGroup]


class Side(Followed):
    observed: Estimate | None


TermKind = Literal["presence", "latest visit", "value"]
Sides = TypedDict("Sides", {"with": Side, "without": Side})


class Term(TypedDict):
    code: str
    description: str | None
    kind: TermKind


class ImportantTerm(Term, Sides):
    odds_ratio: Estimate


class Importance(TypedDict):
    horizon_days: float
    landmarks: Count
    explained: float | None  # the share of the variance of the log odds
    terms: list[ImportantTerm]


class OutcomeMetrics(Size, InStays):
    horizons: dict[str, Horizon]  # by `horizon_key`
    risk_groups: NotRequired[RiskGroups]
    importance: NotRequired[Importance]


class Metrics(TypedDict, total=False):
    """Empty until a model has been evaluated."""

    split: str
    landmarks: Count
    subjects: Count
    stays: Count
    horizons: dict[str, Horizon]  # those of the first outcome
    outcomes: dict[str, OutcomeMetrics]
    new_subjects: "Metrics"


# `learnt_from` counts landmarks, and is None where the model cannot tell.
Evaluated = TypedDict(
    "Evaluated", {"from": str | None, "learnt_from": Count | None, "warnings": list[Private]}
)


# The model


class Epoch(TypedDict):
    phase: str
    epoch: int
    train_loss: float
    tuning_loss: float | None


class Fit(TypedDict):
    folds: int
    landmarks: Count  # that it learnt from
    available: Count  # more, where memory held only a sample
    parameters: int


class Recalibration(TypedDict):
    by_outcome: dict[str, list[float]]  # the logit's offset for each cause
    note: str


class Promotion(TypedDict):
    action: str
    reason: Private


class SiteRate(TypedDict):
    days: float
    factor: float
    fitted_at_days: float
    observed_expected_before: Estimate | None
    observed_expected_after: Estimate | None
    brier_before: Estimate | None
    brier_after: Estimate | None
    brier_difference: Estimate | None


class Privacy(TypedDict):
    rare: dict[str, int] | None  # entries of each part of the vocabulary; None if it cannot tell
    withheld: list[str]  # the settings that listed patients


class GroupSkill(TypedDict):
    """Mean AUCs on `tuning`, over those of a group's targets that occur often enough there."""

    group: str
    targets: int
    auc: float
    prior_use_auc: float


class Pretraining(TypedDict, total=False):
    objective: str
    device: str
    size: str
    parameters: int
    epochs: list[Epoch]
    best_epoch: int
    from_another_model: bool
    # Only for the time to events.
    targets: int
    horizon_days: float  # of the AUCs
    groups: list[GroupSkill]


class ModelFacts(TypedDict, total=False):
    """Training gives the first keys. The others come with its place in a folder or in a zip."""

    settings: dict[str, Any]
    members: list[str]
    in_use: list[str]
    weights: dict[str, float]  # by member
    outcome_weights: dict[str, dict[str, float]]  # of the outcomes that have their own
    reason: str
    no_model: list[str]  # the outcomes that too few subjects had to learn from
    fitted: dict[str, Fit]  # the members other than BEHRT
    recalibration: Recalibration
    device: str
    parameters: int
    networks: int
    epochs: list[Epoch]
    best_epoch: int | None
    from_another_model: bool
    frozen_encoder: bool
    pretrained: bool  # BEHRT started from heads for the time to each code

    pretraining: Pretraining | None  # this folder's, if it was done
    pretraining_note: str  # whether BEHRT started from it, and why
    run: str
    folder: str
    held_out_seen: Count | None  # subjects, by the model that it started from
    left_out: dict[str, str]  # why a family could not be fitted
    promotion: Promotion | None
    privacy: Privacy
    site_rates: dict[str, list[SiteRate]]  # by outcome
