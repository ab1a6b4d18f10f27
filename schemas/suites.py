"""Great Expectations: the suites for the tensors and for the delivery's measured shares."""

from collections.abc import Sequence

import great_expectations.expectations as gxe
from ehrpipe.schemas.rules import Rule


def rule_suite(rules: Sequence[Rule]) -> list[gxe.Expectation]:
    # A set is tested by pandas, where a range would be tested row by row in Python.
    return [
        gxe.ExpectColumnValuesToBeInSet(
            column=rule.name, value_set=list(range(rule.low, rule.high + 1))
        )
        for rule in rules
    ]


def threshold_suite() -> list[gxe.Expectation]:
    """For a frame with one row a check: its `share` of failures and its two thresholds."""
    return [
        gxe.ExpectColumnPairValuesAToBeGreaterThanB(column_A=limit, column_B="share", or_equal=True)
        for limit in ("warn_above", "fail_above")
    ]
