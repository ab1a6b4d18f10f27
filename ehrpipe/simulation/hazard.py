"""The law of death in a simulated cohort, and the exact risk that follows from it.

Each day a subject dies with a chance set by age, chronic conditions and the state left by the
latest discharge; a survivor with a visit due is discharged with a constant chance. Visits still to
come change the state, so the risk at a landmark is that of a Markov chain, not `1 - exp(-h t)`.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ehrpipe.simulation.scenarios import AGES_YEARS, CHRONIC_CONDITIONS, Scenario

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
    day[:states] += discharge_chance * np.kron(due, _visit_transition(scenario))

    survive_day = np.tile(np.exp(-hazard).reshape(-1, states), 2)  # (age x chronic, 2 states)
    survive = np.linalg.matrix_power(survive_day[:, :, None] * day, horizon_days).sum(axis=2)
    risk = 1 - due @ survive.reshape(-1, 2, states)
    # Rounding makes equal risks exactly equal, so that they tie in a ranking.
    return np.asarray(risk.reshape(hazard.shape).round(10), dtype=np.float64)


def _visit_transition(scenario: Scenario) -> NDArray[np.float64]:
    """The chance of each (order, acute) state after a visit, by the state before it."""
    same = np.eye(len(Order))
    with_marker = same[NEXT_ORDER].mean(axis=1)
    order = (1 - scenario.marker_chance) * same + scenario.marker_chance * with_marker
    acute = np.tile([1 - scenario.acute_chance, scenario.acute_chance], (2, 1))
    return np.asarray(np.kron(order, acute), dtype=np.float64)
