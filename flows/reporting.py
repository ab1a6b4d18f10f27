"""All that Prefect is told about a run: progress, artifacts and errors, with no patient's value."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import httpx
from prefect.artifacts import create_markdown_artifact
from prefect.events.worker import EventsWorker
from prefect.logging import get_run_logger
from prefect.logging.handlers import APILogWorker

from ehrpipe.errors import without_values
from ehrpipe.report.markdown import ledger_markdown, metrics_markdown, verdict_markdown
from ehrpipe.stages.builder import Say
from ehrpipe.stages.summary import Summary

_FLUSH_SECONDS = 10

# Where a command shows progress. It is no parameter of the flows, as those are stored.
terminal: ContextVar[Say] = ContextVar("terminal", default=lambda _: None)


@contextmanager
def reporting() -> Iterator[Say]:
    """Around a flow's body. Prefect stores the text of whatever a flow raises."""
    log, show = get_run_logger(), terminal.get()

    def say(line: str) -> None:
        show(line)
        log.info("%s", line)

    try:
        yield say
    except Exception as error:
        safe = without_values(error, "ehrpipe")
        if safe is error:
            raise
        try:
            raise safe from None
        finally:
            safe.__context__ = None  # Prefect pickles it, and once Dask is loaded, with its context


def leave_artifacts(summary: Summary, say: Say) -> None:
    pages = {"verdict": verdict_markdown(summary), "ledger": ledger_markdown(summary)}
    if metrics := metrics_markdown(summary):
        pages["metrics"] = metrics
    # A scoring has no run of its own: its summary names the run whose model it used.
    link = "with the model of" if summary["command"] == "predict" else "recorded as"
    about = f"`ehrpipe {summary['command']}`, {link} run {summary['run']}"
    try:
        for name, page in pages.items():
            create_markdown_artifact(page, f"ehrpipe-{name}", about)
    except httpx.HTTPError:
        say("warning: the Prefect server took no artifacts. The report holds the same facts.")


def flush_records() -> None:
    """Prefect sends task states and logs in the background. At exit our server would be gone."""
    EventsWorker.drain_all(_FLUSH_SECONDS, at_exit=False)
    APILogWorker.drain_all(_FLUSH_SECONDS, at_exit=False)
