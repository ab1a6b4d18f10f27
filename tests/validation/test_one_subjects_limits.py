"""A share that is harmless in a delivery does not refuse one ordinary subject."""

import pytest

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.verdict import apply_thresholds

SOUND = [Measure("faulty_rows:subjects", 0, 1), Measure("faulty_rows:labs", 0, 40)]


@pytest.mark.parametrize(
    ("name", "failed", "total", "status"),
    [
        ("faulty_rows:drugs", 1, 63, "warn"),
        ("faulty_rows:drugs", 10, 20, "warn"),
        ("faulty_rows:drugs", 1, 1, "warn"),
        ("faulty_rows:drugs", 5, 6, "fail"),
        ("changing_traits", 1, 1, "warn"),
        ("unclear_sex:subjects", 6, 6, "warn"),
        ("lost_deaths", 1, 1, "fail"),
        ("mask_sum:windows", 1, 100, "fail"),
    ],
)
def test_a_few_faults_warn_and_a_table_of_them_refuses(name, failed, total, status):
    found = [*SOUND, Measure(name, failed, total)]
    checks, _ = apply_thresholds(found, ValidationSettings(), is_one_subject=True)
    assert {check["name"]: check["status"] for check in checks}[name] == status


@pytest.mark.parametrize(
    ("others", "allowed"),
    [(SOUND[:1], ValidationSettings()), (SOUND, ValidationSettings(max_faulty_share=0))],
)
def test_one_fault_refuses_if_little_else_is_sound_or_none_is_allowed(others, allowed):
    found = [*others, Measure("faulty_rows:visits", 1, 1)]
    checks, _ = apply_thresholds(found, allowed, is_one_subject=True)
    assert checks[-1]["status"] == "fail"
