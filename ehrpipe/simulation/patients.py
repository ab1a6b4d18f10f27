"""Draws subjects, their stays and their deaths. Knows nothing of any file layout."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ehrpipe.simulation.scenarios import (
    ACUTE_CHANCE,
    ACUTE_CONDITIONS,
    AGES_YEARS,
    CHRONIC_CONDITIONS,
    CHRONIC_PREVALENCE,
    MARKER_CHANCE,
    NEXT_ORDER,
    Background,
    Order,
    Scenario,
    daily_hazard,
)

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

MINUTES_PER_DAY = 1440
FOLLOW_UP_DAYS = 365
MOST_VISITS_OF_AN_ATTENDER = 200
IN_HOSPITAL_SHARE_OF_DEATHS = 0.3
LAST_DAY, CLOSING_DAYS = np.datetime64("2189-12-31").astype(int), 4 * 365


@dataclass(frozen=True)
class DrawnSubjects:
    age_years: Integers  # in the year of the first discharge
    first_year: Integers
    female: Flags
    chronic: Flags  # (subjects, conditions)
    died: Flags  # recorded deaths only: those within a year of the last discharge
    last_day: Integers  # of death or else of the last discharge, in days since 1970


@dataclass(frozen=True)
class DrawnVisits:
    """Sorted by subject, then time. Times are minutes since 1970."""

    subject: Integers
    number: Integers
    start_minute: Integers
    end_minute: Integers
    order_before: Integers
    order: Integers
    acute: Flags
    fatal: Flags


def draw_cohort(
    scenario: Scenario, size: int, rng: np.random.Generator
) -> tuple[DrawnSubjects, DrawnVisits]:
    age_index = (rng.beta(2.6, 1.9, size) * len(AGES_YEARS)).astype(np.int64)
    chronic = rng.random((size, CHRONIC_CONDITIONS)) < CHRONIC_PREVALENCE
    hazard = daily_hazard(scenario)[age_index, chronic.sum(axis=1)]  # (size, order, acute)
    first_year = rng.integers(2110, 2190, size)
    new_year = (first_year - 1970).astype("datetime64[Y]").astype("datetime64[D]").astype(np.int64)
    day = new_year + rng.integers(0, 365, size)
    planned_visits, mean_gap_days = _plan_visits(scenario, size, rng)

    order = np.full(size, Order.NEITHER, dtype=np.int64)
    gap_days = np.full(size, FOLLOW_UP_DAYS)  # since the previous discharge
    dying = np.zeros(size, dtype=bool)  # the next stay ends in death
    died = np.zeros(size, dtype=bool)
    rounds: list[Integers] = []
    active = np.arange(size)
    while count := len(active):
        number = len(rounds)
        before = order[active]
        marked = rng.random(count) < MARKER_CHANCE
        after = np.where(marked, NEXT_ORDER[before, rng.integers(0, 2, count)], before)
        acute = (rng.random(count) < ACUTE_CHANCE).astype(np.int64)
        when = (np.full(count, number), day[active], gap_days[active])
        rounds.append(np.stack([active, *when, before, after, acute, dying[active]]))
        order[active] = after

        to_death = rng.geometric(-np.expm1(-hazard[active, after, acute]))
        to_visit = rng.geometric(1 / mean_gap_days[active])
        alive = ~dying[active]
        returns = alive & (number + 1 < planned_visits[active]) & (to_visit < to_death)
        dies = alive & ~returns & (to_death <= FOLLOW_UP_DAYS)
        in_hospital = dies & (rng.random(count) < IN_HOSPITAL_SHARE_OF_DEATHS)
        gap_days[active] = np.where(returns, to_visit, np.where(dies, to_death, 0))
        day[active] += gap_days[active]
        died[active[dies]] = True
        dying[active] = in_hospital
        active = active[returns | in_hospital]

    female = rng.random(size) < 0.52
    subjects = DrawnSubjects(age_index + AGES_YEARS.start, first_year, female, chronic, died, day)
    return subjects, _time_stays(np.concatenate(rounds, axis=1), size, rng)


def _plan_visits(
    scenario: Scenario, size: int, rng: np.random.Generator
) -> tuple[Integers, NDArray[np.float64]]:
    """How many visits each subject makes unless death comes first, and the mean gap between."""
    usual = rng.geometric(1 - scenario.return_chance, size)
    many = np.minimum(10 * (1 + rng.pareto(1.3, size)), MOST_VISITS_OF_AN_ATTENDER).astype(np.int64)
    frequent = rng.random(size) < scenario.frequent_attenders
    return np.where(frequent, many, usual), np.where(frequent, 2000 / many, scenario.mean_gap_days)


def _time_stays(rows: Integers, size: int, rng: np.random.Generator) -> DrawnVisits:
    subject, number, day, gap_days, before, after, acute, fatal = rows[
        :, np.argsort(rows[0], kind="stable")
    ]
    # A subject always leaves at the same time of day. Durations between discharges and to death
    # are then whole days, whether a layout keeps timestamps or only dates.
    end_minute = day * MINUTES_PER_DAY + rng.integers(9 * 60, 20 * 60, size)[subject]
    stay_minutes = 180 + rng.gamma(1.5, 3 * MINUTES_PER_DAY, len(subject)).astype(np.int64)
    stay_minutes = np.minimum(stay_minutes, gap_days * MINUTES_PER_DAY - 16 * 60)
    return DrawnVisits(
        subject, number, end_minute - stay_minutes, end_minute, before, after, acute > 0, fatal > 0
    )


def ending_together(
    subjects: DrawnSubjects, visits: DrawnVisits, rng: np.random.Generator
) -> tuple[DrawnSubjects, DrawnVisits]:
    """Shifts each record as a whole, as MIMIC does, so that it ends in the closing years.

    No label changes, and the many who were discharged in the last year can be on a worklist.
    """
    shift_days = LAST_DAY - rng.integers(0, CLOSING_DAYS, len(subjects.died)) - subjects.last_day
    shift = shift_days[visits.subject] * MINUTES_PER_DAY
    start, end = visits.start_minute + shift, visits.end_minute + shift
    first_year = end[visits.number == 0].astype("datetime64[m]").astype("datetime64[Y]")
    return (
        replace(
            subjects,
            first_year=first_year.astype(np.int64) + 1970,
            last_day=subjects.last_day + shift_days,
        ),
        replace(visits, start_minute=start, end_minute=end),
    )


# ICD-10-CM codes. The diagnoses that can carry risk come first in the list of all codes.
CHRONIC_CODES = {
    "I509": "Heart failure",
    "N189": "Chronic kidney disease",
    "J449": "Chronic obstructive pulmonary disease",
    "E119": "Type 2 diabetes",
    "K7460": "Cirrhosis of the liver",
    "C3490": "Lung cancer",
}
ACUTE_CODES = {
    "A419": "Sepsis",
    "J9600": "Acute respiratory failure",
    "I214": "Myocardial infarction",
    "I639": "Cerebral infarction",
}
MARKER_CODES = {"I4891": "Atrial fibrillation", "K922": "Gastrointestinal haemorrhage"}
RISK_CODES = CHRONIC_CODES | ACUTE_CODES | MARKER_CODES
# These come last, and change no hazard of death. Each follows from two chronic conditions.
COMPLICATION_CODES = {"N179": "Acute kidney failure", "J189": "Pneumonia"}
COMPLICATION_CAUSES = (("N189", "E119"), ("J449", "C3490"))
COMPLICATION_CHANCES = np.array([0.02, 0.25, 0.5])  # in a later visit, with 0, 1 or 2 causes

CHRONIC_RECODING_CHANCE = 0.7
TYPICAL_SHARE = 0.9  # of the background codes of someone with a chronic condition


@dataclass(frozen=True)
class DrawnEvents:
    """One row per event, sorted by visit."""

    visit: Integers
    code: Integers

    def position(self) -> Integers:
        """Counts from 1 within each visit."""
        return np.arange(1, len(self.visit) + 1) - np.searchsorted(self.visit, self.visit)

    def joined(self, others: "DrawnEvents", first_code: int) -> "DrawnEvents":
        """With others whose codes count from `first_code`. A code occurs once in a visit."""
        visit = np.concatenate([self.visit, others.visit])
        code = np.concatenate([self.code, others.code + first_code])
        shape = (visit.max(initial=0) + 1, code.max(initial=0) + 1)
        cells = np.unique(np.ravel_multi_index((visit, code), shape))
        return DrawnEvents(*np.unravel_index(cells, shape))


def draw_background(background: Background, visits: int, rng: np.random.Generator) -> DrawnEvents:
    per_visit = rng.poisson(background.per_visit * rng.gamma(8, 1 / 8, visits))
    cumulative = np.cumsum(1 / np.arange(1, background.codes + 1))
    code = np.searchsorted(cumulative, rng.random(per_visit.sum()) * cumulative[-1])
    return DrawnEvents(np.repeat(np.arange(visits), per_visit), code)


def draw_diagnoses(
    background: Background, subjects: DrawnSubjects, visits: DrawnVisits, rng: np.random.Generator
) -> DrawnEvents:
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
    return DrawnEvents(visit, code).joined(others, len(RISK_CODES))


def made_typical(
    events: DrawnEvents, codes: range, chronic: Flags, rng: np.random.Generator
) -> DrawnEvents:
    """Every sixth of `codes` is typical of one condition, and those who have it get mostly these.

    `chronic` has a row for each visit.
    """
    has = chronic[events.visit]
    condition = (has * rng.random(has.shape)).argmax(axis=1)
    typical = events.code - events.code % CHRONIC_CONDITIONS + condition
    changes = has.any(axis=1) & (rng.random(len(has)) < TYPICAL_SHARE) & np.isin(typical, codes)
    return DrawnEvents(events.visit, np.where(changes, typical, events.code))


def draw_complications(
    chronic: Flags, visits: DrawnVisits, rng: np.random.Generator
) -> DrawnEvents:
    is_cause = np.array([np.isin(list(CHRONIC_CODES), causes) for causes in COMPLICATION_CAUSES])
    chances = COMPLICATION_CHANCES[chronic.astype(np.int64) @ is_cause.T]
    occurs = (rng.random(chances.shape) < chances) & (visits.number > 0)[:, None]
    return DrawnEvents(*np.nonzero(occurs))
