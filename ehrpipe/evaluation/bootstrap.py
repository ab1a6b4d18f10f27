"""95% intervals from resampling subjects, since one subject's landmarks are not independent."""

from collections.abc import Callable

import numpy as np

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, count_subjects
from ehrpipe.facts import Estimate

RESAMPLES = 200
# Past all of these sizes, resampling draws on a share of the subjects, which bounds its cost.
ENOUGH_LANDMARKS = 15_000
ENOUGH_SUBJECTS = 1_000
ENOUGH_CASES = 500
ENOUGH_SUBJECTS_WITH_CASES = 200
ENOUGH_OF_A_SUBJECT = 4  # landmarks that are no cases, on average, where they are thinned
CELLS_PER_BLOCK = 1_000_000

# From some rows and their `counts` (resamples, rows) to one value per resample, by name.
Statistic = Callable[[Integers, Floats], dict[str, Floats]]


def bootstrap(
    statistic: Statistic,
    subject: Integers,
    is_case: Flags,
    rng: np.random.Generator,
    *,
    thin: bool = False,
) -> dict[str, Estimate | None]:
    """Percentile intervals; None if unbounded, or undefined here or in most resamples.

    Values always come from all of the rows. All names share the same resamples, so that an
    interval of a difference is paired. `thin` is for a statistic whose error comes mostly from the
    cases: where subjects have many other landmarks, every few of those then stand for the rest.
    """
    rows = np.arange(len(subject))
    values = centres = statistic(rows, np.ones((1, len(rows))))

    subject = np.unique(subject, return_inverse=True)[1]
    everyone = subjects = int(subject.max()) + 1
    share = max(
        ENOUGH_LANDMARKS / len(rows),
        ENOUGH_SUBJECTS / everyone,
        ENOUGH_CASES / max(int(is_case.sum()), 1),
        ENOUGH_SUBJECTS_WITH_CASES / max(count_subjects(subject, is_case), 1),
    )
    if share < 1:
        subjects = int(np.ceil(share * everyone))
        subject = rng.permutation(everyone)[subject]
        rows = np.flatnonzero(subject < subjects)
    stands_for = np.ones(len(subject))
    others = rows[~is_case[rows]]
    stride = len(others) // max(ENOUGH_LANDMARKS, ENOUGH_OF_A_SUBJECT * subjects)
    if thin and stride > 1:
        stands_for[others] = 0
        stands_for[others[::stride]] = stride
        rows = rows[stands_for[rows] > 0]
    if len(rows) < len(subject):
        subject, stands_for = subject[rows], stands_for[rows]
        centres = statistic(rows, stands_for[None])

    size = max(1, CELLS_PER_BLOCK // len(rows))
    draws = (_draw_counts(subjects, min(size, left), rng) for left in range(RESAMPLES, 0, -size))
    blocks = [statistic(rows, counts.take(subject, axis=1) * stands_for) for counts in draws]
    # Sampling error shrinks with the square root of the number of subjects.
    shrink = np.sqrt(subjects / everyone)
    with np.errstate(invalid="ignore"):  # a calibration slope can be infinite
        return {
            name: _estimate(
                float(value[0]),
                shrink * (np.concatenate([block[name] for block in blocks]) - centres[name]),
            )
            for name, value in values.items()
        }


def _draw_counts(subjects: int, resamples: int, rng: np.random.Generator) -> Floats:
    draws = rng.integers(0, subjects, (resamples, subjects))
    return np.array([np.bincount(draw, minlength=subjects) for draw in draws], dtype=np.float64)


def _estimate(value: float, deviations: Floats) -> Estimate | None:
    deviations = deviations[~np.isnan(deviations)]
    if not np.isfinite(value) or len(deviations) < RESAMPLES / 2:
        return None
    # Weibull's positions are unbiased in coverage; numpy's default would give 94% from 200 draws.
    low, high = value + np.quantile(deviations, [0.025, 0.975], method="weibull")
    if not np.isfinite([low, high]).all():
        return None
    # Ten decimals drop the float noise that would put an exact 0.5 outside its own interval.
    return Estimate(value=round(value, 10), low=round(float(low), 10), high=round(float(high), 10))


def as_share(estimate: Estimate | None, subjects: int) -> Estimate | None:
    """Keeps an interval within 0 and 1.

    Where none or all of the subjects count, so do they in every resample, which would claim
    certainty. The exact binomial limit stands in.
    """
    if estimate is None:
        return None
    value, reach = abs(estimate["value"]), 1 - 0.025 ** (1 / max(subjects, 1))
    low = 1 - reach if value == 1 else max(estimate["low"], 0.0)
    high = reach if value == 0 else min(estimate["high"], 1.0)
    return Estimate(value=value, low=round(low, 10), high=round(high, 10))
