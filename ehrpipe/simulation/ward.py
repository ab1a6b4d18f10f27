"""The scenario `ward`: stays in which nothing can be foretold, with a value every hour.

Each minute of a stay has the same chance of death and the same chance of discharge, so neither the
values nor the time in the stay say anything. An AUC clearly above 0.5 means a leak.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import spans
from ehrpipe.simulation.patients import MINUTES_PER_DAY, DrawnSubjects, DrawnVisits, Integers
from ehrpipe.simulation.scenarios import AGES_YEARS, CHRONIC_CONDITIONS

MEAN_STAY_DAYS = 1
FATAL_SHARE = 0.25
HORIZONS_DAYS = (0.25, 0.5, 1)
# Glucose, lactate and potassium, by MIMIC-IV's item: a usual value and its unit.
ITEMS = {50931: (120, "mg/dL"), 50813: (1.5, "mmol/L"), 50971: (4.2, "mEq/L")}

_ENDS_IN_A_MINUTE = 1 / (MEAN_STAY_DAYS * MINUTES_PER_DAY)


@dataclass(frozen=True)
class DrawnHours:
    """A row for each whole hour into a stay that has not ended by then."""

    visit: Integers
    minute: Integers  # since 1970
    values: NDArray[np.float64]  # (hours, items)


def ward_risk(horizon_days: float) -> float:
    """Of death in this stay, from any instant of it."""
    return float(FATAL_SHARE * (1 - (1 - _ENDS_IN_A_MINUTE) ** (horizon_days * MINUTES_PER_DAY)))


def draw_ward(size: int, rng: np.random.Generator) -> tuple[DrawnSubjects, DrawnVisits, DrawnHours]:
    """Each subject has one stay."""
    year, zeros = rng.integers(2110, 2190, size), np.zeros(size, np.int64)
    new_year = (year - 1970).astype("datetime64[Y]").astype("datetime64[m]").astype(np.int64)
    start = new_year + rng.integers(0, 300 * MINUTES_PER_DAY, size)
    end, fatal = start + rng.geometric(_ENDS_IN_A_MINUTE, size), rng.random(size) < FATAL_SHARE
    age_years, female = rng.choice(AGES_YEARS, size), rng.random(size) < 0.52
    chronic = np.zeros((size, CHRONIC_CONDITIONS), bool)

    hours = (end - start - 1) // 60
    visit = np.repeat(np.arange(size), hours)
    # A subject has levels of its own, by which a model could learn it by heart.
    level, noise = (rng.normal(0, 0.15, (rows, len(ITEMS))) for rows in (size, len(visit)))
    values = np.exp(level[visit] + noise) * [usual for usual, _ in ITEMS.values()]
    return (
        DrawnSubjects(age_years, year, female, chronic, fatal, end // MINUTES_PER_DAY),
        DrawnVisits(np.arange(size), zeros, start, end, zeros, zeros, zeros > 0, fatal),
        DrawnHours(visit, start[visit] + 60 * spans(zeros + 1, hours), values.round(2)),
    )
