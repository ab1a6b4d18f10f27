"""The run summary: the one document behind summary.json, the report and the terminal."""

from typing import Any

from ehrpipe import __version__
from ehrpipe.config.settings import Config
from ehrpipe.stages.builder import Builder
from ehrpipe.stages.wording import describe_task
from ehrpipe.store.documents import FORMAT_VERSION
from ehrpipe.store.folder import now

Summary = dict[str, Any]


def new_summary(run_id: str, command: str, config: Config) -> Summary:
    """Counts stay null where the run did not get far enough to make them."""
    task = config.task
    return {
        "format_version": FORMAT_VERSION,
        "status": "passed",
        "message": None,
        "run": run_id,
        "command": command,
        "ehrpipe": __version__,
        "finished": None,
        "preset": config.preset,
        "task": {
            "name": task.name,
            "outcome": describe_task(task),
            "horizons_days": list(task.horizons_days),
        },
        "max_length": config.model.max_length,
        **dict.fromkeys(["subjects", "deaths", "visits", "tokens", "landmarks", "outcomes"]),
        "stages": {},
        "reruns": {},
        "ledger": {},
        "checks": [],
        "metrics": {},
        "model": None,
    }


def finished(summary: Summary, builder: Builder, error: Exception | None = None) -> Summary:
    return summary | {
        "status": "failed" if error else "passed",
        "message": str(error) if error else None,
        "finished": now(),
        "stages": summary["stages"] | builder.stages,
        "reruns": summary["reruns"] | builder.reruns,
    }
