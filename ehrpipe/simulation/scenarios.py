"""The cohorts that can be simulated, their law of death, and the exact risk that follows.

Each day a subject dies with a chance set by age, chronic conditions and the state left by the
latest discharge; a survivor with a visit due is discharged with a constant chance. Visits still to
come change the state, so the risk at a landmark is that of a Markov chain, not `1 - exp(-h t)`.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

ScenarioName = Literal["hospital", "signal", "noise", "benchmark", "ward"]

AGES_YEARS = range(18, 89)
CHRONIC_CONDITIONS = 6
ACUTE_CONDITIONS = 4
CHRONIC_PREVALENCE = 0.18  # of each condition
ACUTE_CHANCE, MARKER_CHANCE = 0.15, 0.8  # in each visit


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
    """Codes of one table that change no hazard, with Zipf frequencies."""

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
    # Chronic conditions bring complications and typical codes, and records end in the same years.
    is_one_hospital: bool = False


# Those of death after a discharge. `ward` has a law of its own.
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
SCENARIOS["hospital"] = replace(SCENARIOS["signal"], is_one_hospital=True)


DAYS_PER_YEAR = 365


class Order(IntEnum):
    """Which of the two marker codes a record holds. Each occurs once, in separate visits."""

    NEITHER = 0
    A = 1
    B = 2
    A_THEN_B = 3
    B_THEN_A = 4


# The state after a visit that brings a marker, by the state before it and a fair coin.
NEXT_ORDER = np.array(
    [
        [Order.A, Order.B],
        [Order.A_THEN_B, Order.A_THEN_B],
        [Order.B_THEN_A, Order.B_THEN_A],
        [Order.A_THEN_B, Order.A_THEN_B],
        [Order.B_THEN_A, Order.B_THEN_A],
    ],
    dtype=np.int64,
)


def daily_hazard(scenario: Scenario) -> NDArray[np.float64]:
    """Shape (age - youngest age, chronic conditions, order, acute)."""
    hazard = scenario.hazard
    age_years, chronic, order_sign, acute = np.ix_(
        np.array(AGES_YEARS),
        np.arange(CHRONIC_CONDITIONS + 1),
        np.array([0, 0, 0, 1, -1]),
        np.arange(2),
    )
    log_ratio = (
        hazard.per_decade_of_age * (age_years - 60) / 10
        + hazard.per_chronic_condition * chronic
        + hazard.order * order_sign
        + hazard.acute * acute
    )
    return np.asarray(hazard.per_year / DAYS_PER_YEAR * np.exp(log_ratio), dtype=np.float64)


def true_risk(scenario: Scenario, horizon_days: int) -> NDArray[np.float64]:
    """The chance of death within the horizon after a discharge, indexed like `daily_hazard`."""
    hazard = daily_hazard(scenario)
    states = len(Order) * 2
    # Whether another visit is due cannot be seen at the landmark, so it is a hidden half of the
    # state: the first `states` entries have one due, the others never return.
    due = np.array([scenario.return_chance, 1 - scenario.return_chance])
    discharge_chance = 1 / scenario.mean_gap_days
    day = np.eye(2 * states)
    day[:states] *= 1 - discharge_chance
    day[:states] += discharge_chance * np.kron(due, _visit_transition())

    survive_day = np.tile(np.exp(-hazard).reshape(-1, states), 2)  # (age x chronic, 2 states)
    survive = np.linalg.matrix_power(survive_day[:, :, None] * day, horizon_days).sum(axis=2)
    risk = 1 - due @ survive.reshape(-1, 2, states)
    # Rounding makes equal risks exactly equal, so that they tie in a ranking.
    return np.asarray(risk.reshape(hazard.shape).round(10), dtype=np.float64)


def _visit_transition() -> NDArray[np.float64]:
    """The chance of each (order, acute) state after a visit, by the state before it."""
    same = np.eye(len(Order))
    with_marker = same[NEXT_ORDER].mean(axis=1)
    order = (1 - MARKER_CHANCE) * same + MARKER_CHANCE * with_marker
    acute = np.tile([1 - ACUTE_CHANCE, ACUTE_CHANCE], (2, 1))
    return np.asarray(np.kron(order, acute), dtype=np.float64)
