"""The verdict, the ledger and the metrics as Markdown, for Prefect's artifacts."""

import html
import re
from collections.abc import Iterable, Sequence

from ehrpipe.facts import Estimate
from ehrpipe.report import findings, performance, pretraining
from ehrpipe.report.first_page import first_page
from ehrpipe.report.formatting import ABSENT, count, estimate, percent, rate, visible
from ehrpipe.report.performance import TitledHorizon
from ehrpipe.report.small_counts import notice, without_small_counts
from ehrpipe.results.summary import Summary

# An underscore within a word is no markup. The last three would turn bare text into a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.|@", re.IGNORECASE)


def markdown_text(value: str) -> str:
    """Safe anywhere but at the start of a line."""
    one_line = visible(value).replace("\n", " ")
    return html.escape(_MARKUP.sub(r"\\\g<0>", one_line), quote=False)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)


def metrics_table(scored: Sequence[TitledHorizon], *, with_counts: bool) -> str:
    """A column for each horizon. `with_counts` adds a row for the number of outcomes."""
    counts = (count(h.get("episodes", h["events"])) for h in scored)
    rows = [["Episodes" if "episodes" in scored[0] else "Outcomes", *counts]] if with_counts else []
    for metric in performance.METRICS:
        rows.append([metric.name, *(estimate(h[metric.key], metric.places) for h in scored)])
    return markdown_table(["With 95% intervals", *(h["title"] for h in scored)], rows)


def _rounding(summary: Summary) -> list[str]:
    return [text] if (text := notice(summary.min_count)) else []


def verdict_markdown(summary: Summary) -> str:
    first, summary = first_page(summary), without_small_counts(summary)
    verdict, actions = first.data, findings.actions(summary)
    parts = [f"## {verdict.headline}", f"Run {markdown_text(summary.run)}. {verdict.explanation}"]
    if message := findings.unexplained_failure(summary):
        parts.append(f"The reason: {markdown_text(message)}")
    if first.model:
        parts += [f"## {markdown_text(first.model.headline)}", *map(markdown_text, first.results)]
    if pretrained := pretraining.facts_of(summary):
        parts.append(f"{pretraining.described(pretrained)} {pretraining.skill(pretrained)}")
    rows = [
        [findings.STATUSES[c["status"]], c["name"], findings.extent(c), c["detail"], c["remedy"]]
        for finding in (*actions.failures, *actions.misleading, *actions.warnings)
        for c in finding.checks
    ]
    if rows:
        parts.append(markdown_table(["Status", "Check", "Found", "Detail", "What to do"], rows))
    return "\n\n".join([*parts, *_rounding(summary)]) + "\n"


def ledger_markdown(summary: Summary) -> str:
    def reasons(counts: dict[str, int]) -> str:
        return ", ".join(f"{count(rows)} {reason}" for reason, rows in counts.items()) or "0"

    rows = [
        [account.table, count(account.read), count(account.kept)]
        + [reasons(counts) for counts in (account.faults, account.others)]
        for account in findings.accounts(summary)
    ]
    header = ["Table", "Read", "Kept", "Set aside: faulty", "Set aside: no fault"]
    body = markdown_table(header, rows) if rows else "The run stopped before rows were counted."
    return "\n\n".join(["## Row ledger", body, *_rounding(summary)]) + "\n"


def _per_100(found: Estimate | None) -> str:
    if not found:
        return ABSENT
    return f"{percent(found['value'])} ({percent(found['low'])} to {percent(found['high'])})"


def _decision_tables(scored: Sequence[TitledHorizon]) -> list[str]:
    thresholds = [
        [horizon["title"], rate(row["threshold"]), *map(_per_100, shares)]
        for horizon in scored
        for row in horizon.get("thresholds", ())
        for shares in [(row["alerted"], row["sensitivity"], row["ppv"])]
    ]
    scores = [
        [
            horizon["title"],
            score["name"],
            estimate(score["auc"]),
            estimate(score["auc_difference"], signed=True),
            score["note"] or score["verdict"] or "not compared",
        ]
        for horizon in scored
        for score in horizon.get("scores", ())
    ]
    tables = (
        (["Existing score", "Its AUC", "The gain", "Verdict"], scores),
        (["Alert from", "Alerts per 100", "Sensitivity, %", "Predictive value, %"], thresholds),
    )
    return [markdown_table(["Horizon", *header], rows) for header, rows in tables if rows]


def _alarm_table(scored: Sequence[TitledHorizon]) -> list[str]:
    rows = [
        [
            horizon["title"],
            rate(row["threshold"]),
            estimate(row["alerts_per_100_days"], 1),
            *map(_per_100, (row["caught"], row["right"])),
            estimate(performance.lead_time(row["lead_days"], horizon["days"]), 1),
            performance.lead_unit(horizon["days"])[0],
        ]
        for horizon in scored
        if "alarms" in horizon
        for row in horizon["alarms"]["thresholds"]
    ]
    if not rows:
        return []
    header = ["Horizon", "Alarm from", "Alerts per 100 patient-days", "Episodes caught, %"]
    table = markdown_table([*header, "Alerts right, %", "Median lead time", "In"], rows)
    return [performance.alarm_rule(performance.with_alarms(scored)[0]["alarms"]), table]


def metrics_markdown(summary: Summary) -> str:
    """Empty for a run with no metrics."""
    summary = without_small_counts(summary)
    horizons = performance.horizons(summary)
    if not horizons:
        return ""
    parts = [f"## {performance.title(summary)}", markdown_text(performance.headline(summary))]
    if kept_out := performance.not_in_use(summary):
        parts.append(markdown_text(kept_out))
    if doubt := performance.contamination(summary):
        parts.append(markdown_text(doubt))
    if scored := [horizon for horizon in horizons if not horizon["note"]]:
        parts.append(metrics_table(scored, with_counts=True))
    parts += [
        f"At {markdown_text(h['title'])}: {markdown_text(h['note'])}" for h in horizons if h["note"]
    ]
    rows = [
        [
            horizon["title"],
            name,
            estimate(rival["auc"]),
            estimate(rival["auc_difference"], signed=True),
            rival["verdict"] or rival["note"] or "not compared",
        ]
        for horizon in scored
        for name, rival in performance.rivals(horizon).items()
    ]
    if rows:
        parts.append(markdown_table(["Horizon", "Against", "Its AUC", "The gain", "Verdict"], rows))
    parts += [*_alarm_table(scored), *_decision_tables(scored)]
    return (
        "\n\n".join([*parts, *_rounding(summary), "For research. Not validated for care."]) + "\n"
    )
