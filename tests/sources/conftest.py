import itertools

import pytest

from tests.deliveries import deliver
from tests.engine import planned, read_rows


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
