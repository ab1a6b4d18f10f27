import itertools
import os
from contextlib import ExitStack

import pytest

from tests import servers
from tests.deliveries import deliver
from tests.engine import planned, read_rows
from tests.sources.connected import sql

_numbers = itertools.count()


def _require(name):
    if not servers.program(name):
        assert not os.environ.get("CI"), f".ci/run did not install {name}"
        pytest.skip(f"{name} is not installed. .ci/run installs it.")


@pytest.fixture(scope="package")
def postgres():
    """Its URL, and a function that restarts it."""
    _require("initdb")
    with servers.restartable_postgres() as server:
        yield server


@pytest.fixture
def url(postgres):
    """Of a new, empty database."""
    name = f"hospital{next(_numbers)}"
    sql(f"{postgres[0]}/postgres", f"CREATE DATABASE {name}")
    yield f"{postgres[0]}/{name}"
    # While its files are still in memory, where they are much quicker to delete.
    sql(f"{postgres[0]}/postgres", f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="package")
def s3_server():
    _require("weed")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            _isolate_from_aws(patch)
            server = stack.enter_context(servers.s3_server())
        yield server


def _isolate_from_aws(patch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("NO_PROXY", "127.0.0.1")
    patch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def s3(s3_server, monkeypatch):
    endpoint, store = s3_server
    _isolate_from_aws(monkeypatch)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.S3_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.S3_SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    return store


@pytest.fixture
def plan_with(tmp_path):
    """A plan for a small delivery in which one table is this content, or these files."""
    folders = (tmp_path / f"delivery-{number}" for number in itertools.count())

    def plan(content, *overrides, table="events"):
        folder = deliver(next(folders))
        (folder / f"{table}.csv").unlink()
        files = content if isinstance(content, dict) else {f"{table}.csv": content}
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return planned(folder, *overrides)

    return plan


@pytest.fixture
def events(plan_with):
    return lambda content, *overrides: read_rows(plan_with(content, *overrides), "events")
