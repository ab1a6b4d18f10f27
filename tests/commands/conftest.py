import shutil

import pytest

from tests.deliveries import QUICK_MODEL, run


@pytest.fixture(scope="session")
def trained_once(simulated, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "out"
    run("run", simulated, out, *QUICK_MODEL)
    return out


@pytest.fixture
def trained(trained_once, tmp_path):
    """A copy of a whole run on the simulated cohort with QUICK_MODEL."""
    return shutil.copytree(trained_once, tmp_path / "trained")
