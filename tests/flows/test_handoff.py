"""How a pipeline waits for its training, against a stand-in for the server's client."""

from types import SimpleNamespace

import httpx
import pytest

from ehrpipe.errors import EhrpipeError

pytestmark = pytest.mark.slow  # it imports Prefect


class Server:
    """Each poll takes a minute. `minute(n)` gives the run's state, and may show signs of life."""

    def __init__(self, minute):
        self.minute, self.now, self.worker_seen, self.forced = minute, 0, 0, []

    def read_flow_run(self, _):
        self.now += 1
        state = self.minute(self)
        return SimpleNamespace(id=1, name="child", work_pool_name="gpu", state=state)

    def read_work_pool(self, _):
        return SimpleNamespace(is_push_pool=False, is_managed_pool=False)

    def read_workers_for_work_pool(self, _):
        return [SimpleNamespace(last_heartbeat_time=self.worker_seen)]

    def set_flow_run_state(self, _, state, force):
        self.forced.append(state.name)


@pytest.fixture
def wait(monkeypatch, tmp_path):
    from ehrpipe.flows import handoff

    def wait_on(server):
        clock = SimpleNamespace(monotonic=lambda: 60 * server.now, sleep=lambda _: None)
        monkeypatch.setattr(handoff, "time", clock)
        watch, patience = handoff.Watch(tmp_path / "beat"), handoff.Handoff()
        return handoff.wait_for(server, SimpleNamespace(id=1), watch, patience, 0)

    return wait_on


def test_a_server_that_answers_502_for_a_while_cancels_no_training(wait, tmp_path):
    from prefect.states import Completed, Running

    def minute(server):
        (tmp_path / "beat").write_text(str(server.now))
        if 3 < server.now < 30:
            request = httpx.Request("GET", "http://127.0.0.1")
            httpx.Response(502, request=request).raise_for_status()
        return Running() if server.now < 40 else Completed()

    server = Server(minute)
    assert wait(server).state.is_completed() and server.forced == []


@pytest.mark.parametrize("state", ["Running", "Scheduled"])
def test_a_dead_worker_is_noticed_within_minutes_and_a_busy_one_is_waited_for(
    wait, tmp_path, state
):
    from prefect import states

    def minute(server):
        if server.now <= 100:
            server.worker_seen = server.now
            if state == "Running":
                (tmp_path / "beat").write_text(str(server.now))
        return getattr(states, state)()

    server = Server(minute)
    with pytest.raises(EhrpipeError, match="no sign of life for 5 minutes"):
        wait(server)
    assert (server.now, server.forced) == (106, ["Crashed"])
