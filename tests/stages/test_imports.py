import subprocess
import sys

import pytest

SCRIPT = """
import sys
from ehrpipe.stages.imports import import_validators

import_validators()
assert "scipy.stats" not in sys.modules

import great_expectations.expectations as gxe
import pandas as pd
from ehrpipe.validation.expectations import run_suite

even = {"values": ["a", "b"], "weights": [0.5, 0.5]}
near = gxe.ExpectColumnKLDivergenceToBeLessThan(column="x", partition_object=even, threshold=0.1)
print([run_suite("s", [near], pd.DataFrame({"x": list(x)}))["success"] for x in ("abab", "aaab")])

from scipy import stats
assert stats is sys.modules["scipy.stats"]
"""


@pytest.mark.slow
def test_scipy_stats_is_imported_only_for_an_expectation_that_uses_it():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[True, False]\n"), done.stderr
