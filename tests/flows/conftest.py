import pytest

from tests.flows.cohorts import deliver
from tests.flows.processes import Machine


@pytest.fixture(scope="session")
def good_delivery(tmp_path_factory):
    return deliver(tmp_path_factory.mktemp("good"), unreadable_visits=1)


@pytest.fixture(scope="session")
def bad_delivery(tmp_path_factory):
    return deliver(tmp_path_factory.mktemp("bad"), unreadable_visits=100)


@pytest.fixture(scope="session")
def machine(tmp_path_factory):
    """Shared, since Prefect takes ten seconds to create its database."""
    return Machine(tmp_path_factory.mktemp("machine"))
