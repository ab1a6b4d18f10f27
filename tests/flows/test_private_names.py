"""The names of Prefect that are not public and that we use. A new Prefect may move them."""

import inspect

import pytest

pytestmark = pytest.mark.slow


def test_the_workers_that_send_states_and_logs_can_still_be_drained():
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        inspect.signature(worker.drain_all).bind(10, at_exit=False)


def test_the_server_still_takes_its_github_addresses_from_known_views():
    from prefect.server.api import collections

    source = inspect.getsource(collections)
    assert collections.KNOWN_VIEWS and "KNOWN_VIEWS[" in source


def test_the_server_still_asks_whether_an_event_follows_another():
    from prefect.server.models import events

    assert "if _timing_is_tight(occurred, initial_state)" in inspect.getsource(events)


def test_a_server_can_still_be_made_and_its_database_migrated():
    from prefect.server.api.server import create_app
    from prefect.server.database import PrefectDBInterface, provide_database_interface

    inspect.signature(create_app).bind(ephemeral=True)
    inspect.signature(provide_database_interface).bind()
    assert inspect.iscoroutinefunction(PrefectDBInterface.create_db)
