"""The subjects that a model needs, by the three criteria of Riley et al. for a binary outcome."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
from scipy import special

from ehrpipe.report.formatting import Few, longest_days
from ehrpipe.results.summary import Summary

SHRINKAGE, OPTIMISM, MARGIN = 0.9, 0.05, 0.05
USUAL_SHARE = 0.15  # of the highest Cox-Snell R², to assume where nothing better is known


def highest_r_squared(risk: float) -> float:
    return 1 - math.exp(2 * (risk * math.log(risk) + (1 - risk) * math.log(1 - risk)))


def r_squared_of(auc: float, risk: float) -> float:
    """Cox-Snell's, if the log odds are normal with one variance among cases and controls."""
    apart = math.sqrt(2) * NormalDist().inv_cdf(auc)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    weights, spread = weights / weights.sum(), apart * nodes + special.logit(risk)
    cases = weights @ special.log_expit(spread + apart**2 / 2)
    controls = weights @ special.log_expit(apart**2 / 2 - spread)
    log_likelihood = risk * cases + (1 - risk) * controls
    return 1 - (1 - highest_r_squared(risk)) * math.exp(-2 * log_likelihood)


def subjects_needed(parameters: int, risk: float, r_squared: float) -> dict[str, int]:
    """By criterion. The largest is the size that the study needs."""

    def for_shrinkage(factor: float) -> int:
        return math.ceil(parameters / ((factor - 1) * math.log(1 - r_squared / factor)))

    with_little_optimism = r_squared / (r_squared + OPTIMISM * highest_r_squared(risk))
    return {
        # No model can be shrunk by less than its R².
        "shrinkage": for_shrinkage(max(SHRINKAGE, r_squared + 1e-9)),
        "optimism": for_shrinkage(with_little_optimism),
        "overall_risk": math.ceil((1.96 / MARGIN) ** 2 * risk * (1 - risk)),
    }


def rows(shown: Summary, predictors: int) -> Iterator[dict[str, Any]]:
    """One parameter for each predictor is the least that any of the families has."""
    parameters = predictors + len({"age", "sex"} - set(shown.task.get("excluded", ())))
    for outcome in shown.by_outcome or ():
        name, risk = outcome["name"], outcome["incidence"].get("outcome", [0])[-1]
        days = longest_days(shown.task, name)
        sizes = [outcome["cohort"][split]["subjects"] for split in ("train", "tuning")]
        available = sum(size for size in sizes if not isinstance(size, Few))
        if not 0 < risk < 1:
            continue
        usual = USUAL_SHARE * highest_r_squared(risk)
        assumed = {f"{USUAL_SHARE:.0%} of the highest": usual}
        for horizon in shown.metrics["outcomes"][name]["horizons"].values():
            auc = horizon["auc"] and horizon["auc"]["value"]
            if auc and 0.5 < auc < 1 and horizon["days"] == days:
                assumed[f"the AUC of {auc:.2f}"] = r_squared_of(auc, risk)
        for source, r_squared in assumed.items():
            needed = subjects_needed(parameters, risk, r_squared)
            yield {
                "outcome": name,
                "days": days,
                "risk": round(risk, 4),
                "parameters": parameters,
                "r_squared": round(r_squared, 4),
                "r_squared_from": source,
                **{f"needed_for_{criterion}": size for criterion, size in needed.items()},
                "available": available,
                "enough": available >= max(needed.values()),
            }
