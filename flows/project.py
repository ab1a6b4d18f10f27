"""The deployments. prefect.yaml is this module's output, since a wheel holds no such file."""

from typing import Any

import yaml

from ehrpipe.locations import URL_VARIABLE

POOLS = ("cpu", "gpu")
# By parameter, the variable on a worker that holds the URL with its secrets.
URL_VARIABLES = {"data": URL_VARIABLE, "to": "EHRPIPE_TO_URL"}
TRAIN_DEPLOYMENT = "ehrpipe-train/gpu"

_HEADER = """\
# Written by `python -m ehrpipe.flows.project`. Copy it to change schedules or parameters.
# `prefect deploy --all` reads EHRPIPE_DATA, EHRPIPE_OUT and, if set, EHRPIPE_CONFIG and EHRPIPE_TO.
# Each is an absolute path, as the workers see it, or a URL with no password.
# Times are in UTC.
"""
_WAIT_SECONDS = 6 * 3600  # nobody is there to start a scheduled run again


def _deployment(
    name: str, pool: str, parameters: dict[str, str], cron: str | None = None, active: bool = True
) -> dict[str, Any]:
    flow, _, name = name.partition("/")
    return {
        "name": name,
        "entrypoint": f"ehrpipe.flows.pipelines.{flow}",
        "work_pool": {"name": pool},
        "schedules": [{"cron": cron, "timezone": "UTC", "active": active}] if cron else [],
        "parameters": parameters | {"wait_seconds": _WAIT_SECONDS},
    }


def pin_name(flow_run_id: object) -> str:
    return f"flow-run-{flow_run_id}"


def project_text() -> str:
    out = "{{ $EHRPIPE_OUT }}"
    tables = {"data": "{{ $EHRPIPE_DATA }}", "config": "{{ $EHRPIPE_CONFIG }}"}
    to_out, with_model = tables | {"out": out}, tables | {"model": out}
    scores = with_model | {"to": f"{out}/scores.parquet"}
    lists = with_model | {"folder": f"{out}/worklists"}
    project = {
        "name": "ehrpipe",
        # Workers have ehrpipe installed. With no step, Prefect would copy a worker's directory.
        "pull": [{"prefect.deployments.steps.set_working_directory": {"directory": "/"}}],
        "deployments": [
            _deployment("night/nightly", "cpu", lists | {"to": "{{ $EHRPIPE_TO }}"}, "0 5 * * *"),
            _deployment("pipeline/weekly", "cpu", to_out, "0 2 * * 0"),
            _deployment(
                "monitor/weekly", "cpu", with_model | {"out": f"{out}/monitor"}, "0 6 * * 6"
            ),
            _deployment("train/gpu", "gpu", {"out": out}),
            _deployment("pretrain/gpu", "gpu", {"out": out}),
            _deployment("validate/on-demand", "cpu", to_out),
            # Each would read the data once more. With no schedule at all, Prefect would leave in
            # force the one that a server already has.
            _deployment("prepare/nightly", "cpu", to_out, "0 1 * * *", active=False),
            _deployment("score/nightly", "cpu", scores, "0 5 * * *", active=False),
            _deployment("worklist/nightly", "cpu", lists, "30 5 * * *", active=False),
        ],
    }
    return _HEADER + yaml.safe_dump(project, sort_keys=False)


if __name__ == "__main__":
    print(project_text(), end="")
