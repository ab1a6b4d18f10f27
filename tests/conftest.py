import os
import shutil
from pathlib import Path

import hypothesis  # noqa: F401  # or a command that runs in this process would hide it
import pytest

from ehrpipe.simulation.mimic import simulate
from tests.deliveries import CASES, ROOT

# Test processes run side by side, and OpenMP's threads spin when they must share a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("EHRPIPE_PUBLIC_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent: see Tests in docs/architecture.md")
    return folder


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    """300 subjects in MIMIC-IV's layout. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("simulated")
    simulate(folder, 300, seed=1)
    return folder


@pytest.fixture
def clinic(tmp_path):
    return Path(shutil.copytree(CASES / "clinic", tmp_path / "clinic"))
