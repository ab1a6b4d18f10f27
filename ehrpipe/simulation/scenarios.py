"""The cohorts that can be simulated, as plain numbers."""

from dataclasses import dataclass
from typing import Literal

ScenarioName = Literal["signal", "noise", "benchmark"]

AGES_YEARS = range(18, 89)
CHRONIC_CONDITIONS = 6
ACUTE_CONDITIONS = 4


@dataclass(frozen=True)
class Hazard:
    """Deaths per year for a 60-year-old with no condition, and log hazard ratios on top of it."""

    per_year: float
    per_decade_of_age: float = 0.0  # age at the first visit
    per_chronic_condition: float = 0.0
    acute: float = 0.0  # lasts until the next discharge
    order: float = 0.0  # added once marker A is followed by B, subtracted for B then A


@dataclass(frozen=True)
class Background:
    """Codes of one table that say nothing about the outcome, with Zipf frequencies."""

    codes: int
    per_visit: float


@dataclass(frozen=True)
class Scenario:
    hazard: Hazard
    diagnoses: Background
    procedures: Background
    prescriptions: Background
    return_chance: float  # that another visit is due after a discharge
    mean_gap_days: float
    # Frequent attenders make the past foretell the timing of visits. The true risk ignores that,
    # so they only go with a hazard that no visit changes.
    frequent_attenders: float = 0.0
    chronic_prevalence: float = 0.18
    acute_chance: float = 0.15
    marker_chance: float = 0.8


SCENARIOS: dict[ScenarioName, Scenario] = {
    "signal": Scenario(
        hazard=Hazard(
            per_year=0.06, per_decade_of_age=0.36, per_chronic_condition=0.58, acute=1.3, order=0.75
        ),
        diagnoses=Background(codes=160, per_visit=4.5),
        procedures=Background(codes=40, per_visit=0.8),
        prescriptions=Background(codes=80, per_visit=3.5),
        return_chance=0.82,
        mean_gap_days=200,
    ),
    "noise": Scenario(
        hazard=Hazard(per_year=0.15),
        diagnoses=Background(codes=160, per_visit=7),
        procedures=Background(codes=40, per_visit=1),
        prescriptions=Background(codes=80, per_visit=6),
        return_chance=0.9,
        mean_gap_days=120,
    ),
    "benchmark": Scenario(
        hazard=Hazard(per_year=0.05, per_decade_of_age=0.3, per_chronic_condition=0.45),
        diagnoses=Background(codes=25_000, per_visit=11.4),
        procedures=Background(codes=8_300, per_visit=1.65),
        prescriptions=Background(codes=4_000, per_visit=26.8),
        return_chance=0.546,
        mean_gap_days=200,
        frequent_attenders=0.015,
    ),
}
