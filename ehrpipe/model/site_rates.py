"""A site's own rates, as `recalibrate` adds them to a model.

A factor k turns a risk r into 1 - (1 - r)^k, as if the hazard were k times as high. That keeps the
order of the risks exactly, which an offset on the logits of several bins and causes would not.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ehrpipe.model.file_names import SITE_RATES

Floats = NDArray[np.float64]

_MOST_LOG_FACTOR = 20.0


def scaled(risks: Floats, factors: ArrayLike) -> Floats:
    with np.errstate(divide="ignore"):  # a risk of 1 stays 1
        return np.asarray(-np.expm1(np.log1p(-risks) * factors))


def factor_for(risks: Floats, observed: float) -> float:
    """The factor under which the mean risk is the observed one, by bisection."""
    low, high = -_MOST_LOG_FACTOR, _MOST_LOG_FACTOR
    while high - low > 1e-7:
        middle = (low + high) / 2
        too_high = scaled(risks, np.exp(middle)).mean() > observed
        low, high = (low, middle) if too_high else (middle, high)
    return float(np.exp((low + high) / 2))


@dataclass(frozen=True, eq=False)
class SiteRates:
    horizons_days: tuple[int, ...]  # rising
    factors: Floats  # (outcomes, horizons)

    def applied(self, risks: Floats, days: Sequence[int]) -> Floats:
        """`risks` is (landmarks, outcomes, days). Between horizons the factor is interpolated."""
        factors = [np.interp(days, self.horizons_days, own) for own in self.factors]
        horizons = np.isin(days, self.horizons_days)
        risks = scaled(risks, factors)
        # Where the factors differ, a risk must still never fall with time. The days between
        # horizons give way, so that a horizon's risk does not depend on which days were asked for.
        risks[..., horizons] = np.maximum.accumulate(risks[..., horizons], axis=-1)
        ceilings = np.where(horizons, risks, 1)[..., ::-1]
        ceilings = np.minimum.accumulate(ceilings, axis=-1)[..., ::-1]
        return np.asarray(np.maximum.accumulate(np.minimum(risks, ceilings), axis=-1))

    def save(self, folder: Path) -> None:
        document = {"horizons_days": self.horizons_days, "factors": self.factors.tolist()}
        (folder / SITE_RATES).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "SiteRates | None":
        """None for a model that was never recalibrated."""
        if not (folder / SITE_RATES).exists():
            return None
        document = json.loads((folder / SITE_RATES).read_bytes())
        return cls(tuple(document["horizons_days"]), np.array(document["factors"], np.float64))
