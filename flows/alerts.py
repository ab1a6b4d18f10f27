"""Has the Prefect server tell someone of runs that fail, crash, are late or never come.

A message names the deployment, the run and its state, and nothing more. It leaves the building, and
an error's text may hold a small count. `python -m ehrpipe.flows.alerts` serves any server.
"""

import asyncio
import hashlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any, cast
from urllib.parse import urlsplit
from uuid import UUID

from apprise import Apprise
from prefect import get_client
from prefect.blocks.core import Block
from prefect.blocks.notifications import SlackWebhook
from prefect.blocks.webhook import Webhook
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.responses import DeploymentResponse
from prefect.events import AutomationCore, CallWebhook, EventTrigger, SendNotification
from prefect.server.schemas.actions import DeploymentScheduleCreate
from prefect.types import SecretDict
from pydantic import SecretStr

from ehrpipe.durations import in_words
from ehrpipe.errors import UsageError

from .hosting import require_server

VARIABLE = "EHRPIPE_NOTIFY"  # URLs, with spaces between them. `ps` shows a flag to every user.

_ID, _ROLE = "prefect.resource.id", "prefect.resource.role"
_OURS = "ehrpipe-notify"  # the names of our blocks and automations start so
_WENT_WRONG = [f"prefect.flow-run.{state}" for state in ("Failed", "Crashed", "TimedOut", "Late")]
_ENDED = [f"prefect.flow-run.{state}" for state in ("Completed", "Failed", "Crashed", "TimedOut")]
_AS_JSON = SecretDict({"Content-Type": "application/json"})
_FLOWS = "ehrpipe-"
_RUN_WENT_WRONG = (
    "{{ flow.name }}/{{ deployment.name }}: {{ event.event.split('.')[-1] }}. "
    "Run: {{ flow_run.name }}. {{ flow_run | ui_url or '' }}"
)
_TIMES_LOOKED_AT = 400  # of a schedule, to find its longest pause
_MARGIN = 1.25  # of that pause, since one run takes longer than another
_SHORTEST_WATCH_SECONDS = 10  # that Prefect allows


def receivers(urls: Sequence[str]) -> dict[str, Block]:
    """A block for each URL, by its name. A URL is a secret, so no name or error shows it."""
    logging.getLogger("apprise").disabled = True  # it would log each URL that is not for it
    blocks: dict[str, Block] = {}
    for number, url in enumerate(urls or os.environ.get(VARIABLE, "").split(), start=1):
        name = f"{_OURS}-{hashlib.sha256(url.encode()).hexdigest()[:8]}"
        if Apprise().add(url):
            blocks[name] = SlackWebhook(url=SecretStr(url))  # the one that takes any Apprise URL
        elif url.lower().startswith(("http://", "https://")) and urlsplit(url).hostname:
            # Its notification block for plain webhooks would log the URL if the call failed.
            blocks[name] = Webhook(url=SecretStr(url), headers=_AS_JSON)
        else:
            raise UsageError(
                f"--notify: URL {number} is neither a webhook's https:// address nor one that "
                "Apprise knows, such as mailtos://user:password@host?to=team@example.org."
            )
    return blocks


def _action(block: Block, document: UUID, text: str) -> CallWebhook | SendNotification:
    """`text` is a template, which the server fills."""
    if isinstance(block, Webhook):
        payload = "{% set text %}" + text + '{% endset %}{"text": {{ text | tojson }} }'
        return CallWebhook(block_document_id=document, payload=payload)
    return SendNotification(block_document_id=document, subject="ehrpipe", body=text)


def _longest_pause_seconds(deployment: DeploymentResponse) -> float | None:
    """Between two of its runs. None if it is not run again and again."""
    active = [one.model_dump(include={"schedule"}) for one in deployment.schedules if one.active]
    schedules = [DeploymentScheduleCreate(**one).schedule for one in active]
    each = [asyncio.run(schedule.get_dates(_TIMES_LOOKED_AT)) for schedule in schedules]
    pauses = [[(b - a).total_seconds() for a, b in pairwise(times)] for times in each]
    return min(map(max, filter(None, pauses)), default=None)


def _automations(
    client: SyncPrefectClient, documents: Sequence[tuple[Block, UUID]]
) -> Iterator[AutomationCore]:
    def automation(name: str, about: str, text: str, **trigger: Any) -> AutomationCore:
        return AutomationCore(
            name=f"{_OURS}: {name}",
            description=about,
            trigger=EventTrigger(**trigger),
            actions=[_action(*document, text) for document in documents],
        )

    yield automation(
        "failed, crashed or late",
        "For every deployment of ehrpipe's flows.",
        _RUN_WENT_WRONG,
        expect=_WENT_WRONG,
        match_related=[
            {_ROLE: "flow", "prefect.resource.name": f"{_FLOWS}*"},
            {_ROLE: "deployment"},
        ],
        for_each=[_ID],
    )
    ours = filters.FlowFilter(name=filters.FlowFilterName(like_=_FLOWS))
    for deployment in client.read_deployments(flow_filter=ours):
        if pause := _longest_pause_seconds(deployment):
            name = f"{client.read_flow(deployment.flow_id).name}/{deployment.name}"
            within = timedelta(seconds=max(pause * _MARGIN, _SHORTEST_WATCH_SECONDS))
            # Each run that ends starts the clock anew. So this also tells of one that hangs.
            yield automation(
                f"{name} is missing",
                f"{name}: Missing. No run has ended for {in_words(within / timedelta(days=1))}.",
                "{{ automation.description }}",
                posture="Proactive",
                after=_ENDED,
                expect=_ENDED,
                match_related={_ID: f"prefect.deployment.{deployment.id}"},
                within=within,
            )


def _what_it_does(automation: AutomationCore) -> object:
    return automation.name, automation.trigger, automation.actions


def tell(blocks: Mapping[str, Block]) -> list[str]:
    """From now on these are told, and no others of ours. Gives the automations' names."""
    with get_client(sync_client=True) as client:
        documents = [
            (block, cast(UUID, block.save(name, overwrite=True))) for name, block in blocks.items()
        ]
        present = [one for one in client.read_automations() if one.name.startswith(_OURS)]
        wanted = list(_automations(client, documents))
        # One that is as it should be is left alone, so that its clock runs on.
        for new in wanted:
            if _what_it_does(new) not in map(_what_it_does, present):
                client.create_automation(new)
        for old in present:
            if _what_it_does(old) not in map(_what_it_does, wanted):
                client.delete_automation(old.id)
        for document in client.read_block_documents(include_secrets=False):
            if (document.name or "").startswith(_OURS) and document.name not in blocks:
                client.delete_block_document(document.id)
    return [one.name for one in wanted]


def _main() -> None:
    try:
        if not (blocks := receivers(sys.argv[1:])):
            raise UsageError(f"Give the URLs that are to be told, or set {VARIABLE} to them.")
        require_server()
        print(*tell(blocks), sep="\n")
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    _main()
