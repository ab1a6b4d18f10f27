"""Outcomes that go missing between two deliveries would be learnt as survivals."""

import pytest

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.validation.checks import limits
from ehrpipe.validation.drift import drift_measures


@pytest.mark.parametrize(
    ("before", "now", "fails"),
    [(200, 60, True), (200, 140, False), (200, 600, False), (20, 8, False)],
)
def test_only_a_clear_fall_by_more_than_half_fails(before, now, fails):
    rest = {"rows": {}, "codes": {}, "task": "same", "landmarks": 1000}
    rate = drift_measures(rest | {"outcomes": now}, rest | {"outcomes": before})[-1]
    assert (rate.failed / rate.total > limits(rate, ValidationSettings())[1]) == fails
