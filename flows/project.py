"""The deployments. prefect.yaml is this module's output, since a wheel holds no such file."""

from typing import Any

import yaml

POOLS = ("cpu", "gpu")
TRAIN_DEPLOYMENT = "ehrpipe-train/gpu"

_HEADER = """\
# Written by `python -m ehrpipe.flows.project`. Copy it to change schedules or parameters.
# `prefect deploy --all` reads EHRPIPE_DATA, EHRPIPE_OUT and, if it is set, EHRPIPE_CONFIG.
# Each is an absolute path, as the workers see it. Times are in UTC.
"""
_WAIT_SECONDS = 6 * 3600  # nobody is there to start a scheduled run again


def _deployment(
    flow: str, name: str, pool: str, cron: str | None, parameters: dict[str, str]
) -> dict[str, Any]:
    return {
        "name": name,
        "entrypoint": f"ehrpipe.flows.pipelines.{flow}",
        "work_pool": {"name": pool},
        "schedules": [{"cron": cron, "timezone": "UTC"}] if cron else [],
        "parameters": parameters | {"wait_seconds": _WAIT_SECONDS},
    }


def pin_name(flow_run_id: object) -> str:
    return f"flow-run-{flow_run_id}"


def project_text() -> str:
    out = "{{ $EHRPIPE_OUT }}"
    tables = {"data": "{{ $EHRPIPE_DATA }}", "config": "{{ $EHRPIPE_CONFIG }}"}
    scores = {"model": out, "to": f"{out}/scores.parquet"}
    lists = {"model": out, "folder": f"{out}/worklists"}
    watch = {"model": out, "out": f"{out}/monitor"}
    project = {
        "name": "ehrpipe",
        # Workers have ehrpipe installed. With no step, Prefect would copy a worker's directory.
        "pull": [{"prefect.deployments.steps.set_working_directory": {"directory": "/"}}],
        "deployments": [
            _deployment("validate", "on-demand", "cpu", None, tables | {"out": out}),
            _deployment("prepare", "nightly", "cpu", "0 1 * * *", tables | {"out": out}),
            _deployment("pipeline", "weekly", "cpu", "0 2 * * 0", tables | {"out": out}),
            _deployment("train", "gpu", "gpu", None, {"out": out}),
            _deployment("pretrain", "gpu", "gpu", None, {"out": out}),
            _deployment("score", "nightly", "cpu", "0 5 * * *", tables | scores),
            _deployment("worklist", "nightly", "cpu", "30 5 * * *", tables | lists),
            _deployment("monitor", "weekly", "cpu", "0 6 * * 6", tables | watch),
        ],
    }
    return _HEADER + yaml.safe_dump(project, sort_keys=False)


if __name__ == "__main__":
    print(project_text(), end="")
