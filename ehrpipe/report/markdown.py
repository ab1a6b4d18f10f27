"""The verdict, the ledger and the metrics as Markdown, for Prefect's artifacts."""

import html
import re
from collections.abc import Iterable, Iterator, Sequence

from ehrpipe.facts import Compared, Estimate
from ehrpipe.report import findings, performance, pretrained_skill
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


def paragraphs(*parts: str | None) -> str:
    """Of those that are not empty. They are Markdown already."""
    return "\n\n".join(filter(None, parts)) + "\n"


def verdict_markdown(summary: Summary) -> str:
    first, summary = first_page(summary), without_small_counts(summary)
    verdict, actions = first.data, findings.actions(summary)
    parts = [f"## {verdict.headline}", f"Run {markdown_text(summary.run)}. {verdict.explanation}"]
    if message := findings.unexplained_failure(summary):
        parts.append(f"The reason: {markdown_text(message)}")
    if first.model:
        parts += [f"## {markdown_text(first.model.headline)}", *map(markdown_text, first.results)]
    if pretrained := pretrained_skill.facts_of(summary):
        parts.append(
            f"{pretrained_skill.described(pretrained)} {pretrained_skill.skill(pretrained)}"
        )
    rows = [
        [findings.STATUSES[c["status"]], c["name"], findings.extent(c), c["detail"], c["remedy"]]
        for finding in (*actions.failures, *actions.misleading, *actions.warnings)
        for c in finding.checks
    ]
    if rows:
        parts.append(markdown_table(["Status", "Check", "Found", "Detail", "What to do"], rows))
    return paragraphs(*parts, notice(summary.min_count))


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
    return paragraphs("## Row ledger", body, notice(summary.min_count))


def _per_100(found: Estimate | None) -> str:
    if not found:
        return ABSENT
    return f"{percent(found['value'])} ({percent(found['low'])} to {percent(found['high'])})"


def _against(rival: Compared) -> list[str]:
    return [estimate(rival["auc"]), estimate(rival["auc_difference"], signed=True)]


def _tables(scored: Sequence[TitledHorizon]) -> Iterator[str]:
    """Each has the rows of all horizons."""

    def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
        return markdown_table(["Horizon", *header], rows) if rows else ""

    rivals, alarms, scores, thresholds = [], [], [], []
    for horizon in scored:
        title, days = horizon["title"], horizon["days"]
        for name, rival in performance.rivals(horizon).items():
            verdict = rival["verdict"] or rival["note"] or "not compared"
            rivals.append([title, name, *_against(rival), verdict])
        for alarm in horizon["alarms"]["thresholds"] if "alarms" in horizon else ():
            rung = rate(alarm["threshold"]), estimate(alarm["alerts_per_100_days"], 1)
            caught = _per_100(alarm["caught"]), _per_100(alarm["right"])
            lead = estimate(performance.lead_time(alarm["lead_days"], days), 1)
            alarms.append([title, *rung, *caught, lead, performance.lead_unit(days)[0]])
        for score in horizon.get("scores", ()):
            verdict = score["note"] or score["verdict"] or "not compared"
            scores.append([title, score["name"], *_against(score), verdict])
        for row in horizon.get("thresholds", ()):
            shares = row["alerted"], row["sensitivity"], row["ppv"]
            thresholds.append([title, rate(row["threshold"]), *map(_per_100, shares)])

    yield table(["Against", "Its AUC", "The gain", "Verdict"], rivals)
    if alarms:
        yield performance.alarm_rule(performance.with_alarms(scored)[0]["alarms"])
    header = ["Alarm from", "Alerts per 100 patient-days", "Episodes caught, %", "Alerts right, %"]
    yield table([*header, "Median lead time", "In"], alarms)
    yield table(["Existing score", "Its AUC", "The gain", "Verdict"], scores)
    header = ["Alert from", "Alerts per 100", "Sensitivity, %", "Predictive value, %"]
    yield table(header, thresholds)


def metrics_markdown(summary: Summary) -> str:
    """Empty for a run with no metrics."""
    summary = without_small_counts(summary)
    if not (horizons := performance.horizons(summary)):
        return ""
    scored = [horizon for horizon in horizons if not horizon["note"]]
    cautions = performance.not_in_use(summary), performance.contamination(summary)
    return paragraphs(
        f"## {performance.title(summary)}",
        *(markdown_text(text) for text in (performance.headline(summary), *cautions) if text),
        metrics_table(scored, with_counts=True) if scored else None,
        *(markdown_text(f"At {h['title']}: {h['note']}") for h in horizons if h["note"]),
        *_tables(scored),
        notice(summary.min_count),
        "For research. Not validated for care.",
    )
