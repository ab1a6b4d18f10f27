"""The report page."""

import html
import json
from typing import Any


def render_report(summary: dict[str, Any]) -> str:
    return f"<!doctype html><pre>{html.escape(json.dumps(summary, indent=1))}</pre>"
