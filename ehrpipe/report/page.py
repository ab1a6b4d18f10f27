"""The report: one HTML file that runs no script and loads nothing."""

import base64
import hashlib
import html
import re
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from ehrpipe.report import card, findings, formatting, performance, pretrained_skill
from ehrpipe.report.figures import curves, histograms
from ehrpipe.report.first_page import first_page
from ehrpipe.report.small_counts import notice, without_small_counts
from ehrpipe.results.summary import Summary

_TEMPLATES = Path(__file__).with_name("templates")


def _printable(value: object) -> object:
    return formatting.visible(value) if type(value) is str else value


def _with_code(remedy: str) -> Markup:
    escaped = html.escape(formatting.visible(remedy))
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped))


def _moment(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def template(name: str) -> jinja2.Template:
    return _environment().get_template(name)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = (_TEMPLATES / "report.css").read_text(encoding="utf-8")
    environment.globals |= {
        "style": Markup(style),
        "style_digest": base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        "card": card,
        "curves": curves,
        "findings": findings,
        "histograms": histograms,
        "performance": performance,
        "pretrained_skill": pretrained_skill,
        "in_brackets": formatting.in_brackets,
        "percent": formatting.percent,
        "rate": formatting.rate,
        "decimal": formatting.decimal,
        "interval": formatting.interval,
        "estimate": formatting.estimate,
    }
    environment.filters |= {
        "n": formatting.count,
        "counted": formatting.counted,
        "days": formatting.days,
        "task_horizons": formatting.task_horizons,
        "with_code": _with_code,
        "moment": _moment,
        "with_thresholds": performance.with_thresholds,
        "decision_curve": curves.decision_curve,
        "calibration": curves.calibration,
    }
    environment.globals["show"] = environment.get_template("macros.html").module
    return environment


def render_report(summary: Summary) -> str:
    """A run that stopped early has fewer parts in its summary, and so fewer sections."""
    shown = without_small_counts(summary)
    return template("page.html").render(
        summary=shown,
        accounts=findings.accounts(summary),
        total=findings.total_account(summary),
        scoring=summary.command == "predict",
        rounding=notice(summary.min_count),
        first=first_page(summary),
        pretrained=pretrained_skill.facts_of(shown),
        horizons=performance.horizons(shown),
    )
