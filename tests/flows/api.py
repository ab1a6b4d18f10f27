"""A Prefect server's REST API, as the UI uses it."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx

from tests.flows.processes import eventually

FINAL = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}


class Api:
    """Of an `ehrpipe serve`, found as its user finds it: by what it prints."""

    def __init__(self, serve):
        serve.wait_for("export PREFECT_API_URL=")
        self.url = re.search(r"PREFECT_API_URL=(\S+)", serve.output)[1]
        self.password_file = Path(re.search(r"\$\(cat (\S+)\)", serve.output)[1])
        self.password = self.password_file.read_text().strip()

    def call(self, method, path, body=None):
        def answer():
            options = {"auth": tuple(self.password.split(":")), "timeout": 120, "trust_env": False}
            reply = httpx.request(method, self.url + path, json=body, **options)
            return reply.status_code != 503 and reply  # SQLite was busy; every client tries again

        response = eventually(answer, "the server is free").raise_for_status()
        return response.json() if response.content else None

    def find(self, kind, **filters):
        return self.call("POST", f"/{kind}/filter", filters)

    def deployment(self, name):
        return self.call("GET", f"/deployments/name/ehrpipe-{name}")

    def start(self, name, **parameters):
        parameters = {k: str(v) if isinstance(v, Path) else v for k, v in parameters.items()}
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.call("POST", path, {"parameters": parameters})

    def add_schedule(self, name, schedule, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/schedules"
        self.call("POST", path, [{"schedule": schedule, "parameters": parameters}])

    def unschedule(self):
        """The tests may be running at five in the morning."""
        for deployment in self.find("deployments"):
            for schedule in deployment["schedules"]:
                self.call("DELETE", f"/deployments/{deployment['id']}/schedules/{schedule['id']}")

    def scheduled(self, name, **parameters):
        """A run that only the scheduler starts, in a few seconds."""
        own = {"deployments": {"id": {"any_": [self.deployment(name)["id"]]}}}
        earlier, due = {run["id"] for run in self.find("flow_runs", **own)}, datetime.now(UTC)

        def new_runs():
            nonlocal due
            runs = [run for run in self.find("flow_runs", **own) if run["id"] not in earlier]
            if not runs and datetime.now(UTC) > due:
                # A busy scheduler may look only after the time has passed. Then it gets another.
                due = datetime.now(UTC) + timedelta(seconds=6)
                once = {"rrule": f"DTSTART:{due:%Y%m%dT%H%M%S}Z\nRRULE:FREQ=DAILY;COUNT=1"}
                self.add_schedule(name, once, **parameters)
            return runs

        return eventually(new_runs, "a run is scheduled")[0]

    def ended(self, run):
        def final():
            now = self.call("GET", f"/flow_runs/{run['id']}")
            return now["state_type"] in FINAL and now

        return eventually(final, f"{run['name']} has ended")

    def children(self, run):
        return self.find("flow_runs", flow_runs={"parent_flow_run_id": {"any_": [run["id"]]}})

    def artifacts(self, run):
        found = self.find("artifacts", artifacts={"flow_run_id": {"any_": [run["id"]]}})
        return {artifact["key"]: artifact for artifact in found if artifact["key"]}

    def log(self, run):
        lines = self.find("logs", logs={"flow_run_id": {"any_": [run["id"]]}})
        return "\n".join(line["message"] for line in lines)
