"""Great Expectations is the same in the command line as in a program, which gets all of it."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

DESCRIBE = """
import great_expectations.expectations as gxe
for name in dir(gxe):
    for key, field in getattr(getattr(gxe, name), "__fields__", {}).items():
        checks = sorted(field.class_validators), len(field.post_validators or ())
        print(name, key, field.required, field.alias, field.field_info.description, checks)
"""
IN_A_PROGRAM = """
import sys
from ehrpipe.schemas import suites
assert {"altair", "scipy.stats", "sqlalchemy"} <= sys.modules.keys()
"""
LEAN = """
import sys
from ehrpipe.schemas.lean_import import in_own_process
in_own_process.set()
from ehrpipe.schemas import suites
assert not {"altair", "scipy.stats", "sqlalchemy"} & sys.modules.keys()
import sqlalchemy
from great_expectations.expectations.core import expect_column_kl_divergence_to_be_less_than as kl
assert kl.stats.entropy([1]) == 0
"""


def test_its_expectations_are_the_same_and_what_was_left_out_can_still_be_used():
    usual, lean = (
        subprocess.run([sys.executable, "-c", start + DESCRIBE], capture_output=True, check=True)
        for start in (IN_A_PROGRAM, LEAN)
    )
    assert usual.stdout.count(b"\n") > 500
    assert lean.stdout == usual.stdout
