"""Starts commands apart from the user's Prefect set-up, and finds every process they leave."""

import logging
import os
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock

import psutil

from ehrpipe.config.settings import ExecutionSettings
from tests.deliveries import command_line

PATIENCE_SECONDS = 600  # for a slow and busy machine; nothing here measures time


def eventually(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.25)
    return result


@contextmanager
def on_log_line(start, action):
    """Calls `action` when the library logs a line that starts so. At least one line must."""
    calls, logger, handler = [], logging.getLogger("ehrpipe"), logging.Handler()

    def emit(record):
        if record.getMessage().startswith(start):
            calls.append(action())

    handler.emit = emit
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    assert calls


class Started:
    """A process whose descendants can be found by a mark in their environment, even as orphans."""

    def __init__(self, command, environment, log):
        self.mark, self.log = uuid.uuid4().hex, log
        with log.open("w") as stream:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=environment | {"EHRPIPE_TEST_MARK": self.mark},
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, f"'{text}'")
        assert text in self.output

    def family(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("EHRPIPE_TEST_MARK") == self.mark
        ]

    def listening_on(self):
        found = set()
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                found |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        return found


class Machine:
    """A PREFECT_HOME of its own, and none of the user's Prefect settings."""

    def __init__(self, folder, **settings):
        self.folder, self.home = folder, folder / "prefect"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "EHRP"))}
        self.environment = inherited | {"PREFECT_HOME": str(self.home), **settings}

    @contextmanager
    def start(self, *command, **settings):
        log = self.folder / f"{uuid.uuid4().hex}.log"
        started = Started(command, self.environment | settings, log)
        try:
            yield started
        finally:
            for process in started.family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            started.wait()

    @contextmanager
    def here(self, url=None, password=None):
        """Flows run in the tests' own process, and so import their libraries only once.

        They use the server at `url`, or else share one temporary server.
        """
        from ehrpipe.flows.serve import server_for_command
        from ehrpipe.flows.tasks import flush_records
        from prefect.settings import get_current_settings, temporary_settings

        settings = {"home": self.home, "api.url": url, "api.auth_string": password}
        with mock.patch.dict(os.environ, self.environment, clear=True), ExitStack() as stack:
            stack.enter_context(temporary_settings(settings))
            if url is None:
                stack.enter_context(server_for_command(ExecutionSettings()))
            os.environ["PREFECT_API_URL"] = get_current_settings().api.url
            stack.callback(flush_records)
            yield

    def python(self, *arguments, **settings):
        return self.start(sys.executable, *arguments, **settings)

    def ehrpipe(self, *arguments, **settings):
        return self.start(*command_line(*arguments), **settings)

    def finish(self, *arguments, code=0, **settings):
        """The output of a command that must end with this code, quietly and leaving nothing."""
        with self.ehrpipe(*arguments, **settings) as command:
            assert command.wait() == code, command.output
            assert command.family() == []
            assert "Traceback" not in command.output
            return command.output
