"""Draws the codes of each visit, as indexes into a table's list of codes."""

from dataclasses import dataclass

import numpy as np

from ehrpipe.indices import opens_run
from ehrpipe.simulation.cohort import Integers, Subjects, Visits
from ehrpipe.simulation.hazard import Order
from ehrpipe.simulation.scenarios import ACUTE_CONDITIONS, CHRONIC_CONDITIONS, Background

# The diagnoses that can carry risk come first in the list, as ICD-10-CM codes.
CHRONIC_CODES = ("I509", "N189", "J449", "E119", "K7460", "C3490")
ACUTE_CODES = ("A419", "J9600", "I214", "I639")
MARKER_CODES = ("I4891", "K922")
RISK_CODES = CHRONIC_CODES + ACUTE_CODES + MARKER_CODES

CHRONIC_RECODING_CHANCE = 0.7


@dataclass(frozen=True)
class Events:
    """One row per event, sorted by visit."""

    visit: Integers
    code: Integers

    def position(self) -> Integers:
        """Counts from 1 within each visit."""
        return np.arange(1, len(self.visit) + 1) - np.searchsorted(self.visit, self.visit)


def draw_background(background: Background, visits: int, rng: np.random.Generator) -> Events:
    per_visit = rng.poisson(background.per_visit * rng.gamma(8, 1 / 8, visits))
    cumulative = np.cumsum(1 / np.arange(1, background.codes + 1))
    code = np.searchsorted(cumulative, rng.random(per_visit.sum()) * cumulative[-1])
    return Events(np.repeat(np.arange(visits), per_visit), code)


def draw_diagnoses(
    background: Background, subjects: Subjects, visits: Visits, rng: np.random.Generator
) -> Events:
    """Every fact that the hazard uses is on record by the discharge from which it applies."""
    count = len(visits.subject)
    present = np.zeros((count, len(RISK_CODES)), dtype=bool)
    coded = rng.random((count, CHRONIC_CONDITIONS)) < CHRONIC_RECODING_CHANCE
    coded[visits.number == 0] = True
    present[:, :CHRONIC_CONDITIONS] = subjects.chronic[visits.subject] & coded
    acute_code = CHRONIC_CONDITIONS + rng.integers(0, ACUTE_CONDITIONS, count)
    present[np.arange(count), acute_code] = visits.acute
    marked = visits.order != visits.order_before
    present[:, -2] = marked & np.isin(visits.order, [Order.A, Order.B_THEN_A])
    present[:, -1] = marked & np.isin(visits.order, [Order.B, Order.A_THEN_B])

    visit, code = np.nonzero(present)
    others = draw_background(background, count, rng)
    return _once_per_visit(
        np.concatenate([visit, others.visit]),
        np.concatenate([code, others.code + len(RISK_CODES)]),
    )


def _once_per_visit(visit: Integers, code: Integers) -> Events:
    key = np.sort(visit << 32 | code)
    key = key[opens_run(key)]
    return Events(key >> 32, key & 0xFFFFFFFF)
