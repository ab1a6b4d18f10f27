"""The files of `export-study`, by name. Every count in them has passed `report.min_count`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from ehrpipe.durations import short_name
from ehrpipe.evaluation.calibration_fit import Curve
from ehrpipe.facts import AttritionStep, OutcomeMetrics, Size, Split
from ehrpipe.report import performance, pretrained_skill
from ehrpipe.report.figures import curves, histograms
from ehrpipe.report.figures.standalone import flow_diagram, standalone
from ehrpipe.report.figures.svg import Figure
from ehrpipe.report.first_page import FirstPage, first_page
from ehrpipe.report.formatting import count, days, longest_days
from ehrpipe.report.manuscript import sample_size, table_one, tripod
from ehrpipe.report.markdown import markdown_table, markdown_text, paragraphs
from ehrpipe.report.small_counts import notice, without_small_counts
from ehrpipe.results.characteristics import Characteristics
from ehrpipe.results.summary import Summary
from ehrpipe.store.stage_frames import for_spreadsheets

OVERVIEW = "study.md"
_NOTHING = dict.fromkeys(("value", "low", "high"))


@dataclass(frozen=True)
class Study:
    summary: Summary  # with the true counts
    subjects: Characteristics
    curves: Mapping[tuple[str, float], Curve]  # by outcome and horizon
    model: Mapping[str, pl.DataFrame]  # the linear model's tables, by the stems of their files


def _csv(rows: pl.DataFrame) -> str:
    texts = [name for name, kind in rows.schema.items() if kind == pl.String]
    # An empty text would be written in quotes.
    return rows.with_columns(for_spreadsheets(n).replace("", None) for n in texts).write_csv()


def _frame(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(rows, infer_schema_length=None)


def _count(number: int) -> str:
    """Without the commas that would keep a program from reading it."""
    return count(number).replace(",", "")


def _slug(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text.lower()).strip("_")[:60]


def _suffixes(summary: Summary) -> dict[str, str]:
    """By outcome, for the names of files. The number tells apart names that are spelled alike."""
    names = summary.task["outcomes"]
    return {name: f"_{n}_{_slug(name)}" if names[1:] else "" for n, name in enumerate(names, 1)}


def _model_figures(
    study: Study, result: OutcomeMetrics, outcome: str, suffix: str
) -> Iterator[tuple[str, Figure | None]]:
    scored = [horizon for horizon in result["horizons"].values() if not horizon["note"]]
    for horizon in scored:
        at = f"{suffix}_{short_name(horizon['days'])}"
        curve = study.curves[outcome, horizon["days"]]
        yield f"calibration{at}", curves.calibration(horizon, curve)
        if "decision_curve" in horizon:
            yield f"decision_curve{at}", curves.decision_curve(horizon)
        for number, score in enumerate(horizon.get("scores", ()), 1):
            stems = (f"{kind}{at}_score_{number}" for kind in ("calibration", "decision_curve"))
            yield from zip(stems, curves.against_risk(horizon, score), strict=False)
        if "alarms" in horizon:
            yield f"alarms{at}", curves.workload_curve(horizon)
    if scored and "risk_groups" in result:
        yield f"risk_groups{suffix}", curves.incidence_by_risk(result["risk_groups"])


def _figures(study: Study, shown: Summary) -> Iterator[tuple[str, Figure | None]]:
    suffixes = _suffixes(shown)
    for figure in histograms.shapes(shown):
        yield _slug(figure.title), figure
    for outcome, incidence in curves.incidences(shown).items():
        yield f"incidence{suffixes[outcome]}", incidence
    for outcome, suffix in suffixes.items():
        for stem, own in _model_figures(study, shown.metrics["outcomes"][outcome], outcome, suffix):
            yield stem, replace(own, title=f"{own.title}: {outcome}") if own and suffix else own
    learnt = {"learning": None if shown.evaluated else shown.model}
    for name, facts in (learnt | {"pretraining": pretrained_skill.facts_of(shown)}).items():
        for number, figure in enumerate(curves.learning_curves(facts) if facts else (), 1):
            yield f"{name}_curves_{number}", figure


def _flow(steps: Sequence[AttritionStep], cohort: Mapping[str, Split]) -> tuple[str, pl.DataFrame]:
    splits: dict[str, Size] = {n: s for n, s in cohort.items() if n != "all" and s["landmarks"]}
    counts = ("subjects", "landmarks", "subjects_removed", "landmarks_removed")
    boxes: list[tuple[str, Any]] = [*((step["rule"], step) for step in steps), *splits.items()]
    rows = [{"step": name} | {k: _count(own[k]) for k in counts if k in own} for name, own in boxes]
    return flow_diagram(steps, splits), _frame(rows)


def _metrics(shown: Summary) -> Iterator[dict[str, Any]]:
    """Of the model overall and in each group, and then of its rivals."""
    keys = [metric.key for metric in performance.METRICS] + ["auc_difference", "brier_difference"]
    for outcome, result in shown.metrics["outcomes"].items():
        for horizon in result["horizons"].values():
            groups: list[tuple[str, Any]] = [("all", horizon)]
            groups += [(g["name"], g) for g in (*horizon["groups"], *horizon.get("periods", ()))]
            for attribute, own in horizon.get("subgroups", {}).items():
                groups += [(f"{attribute}: {group['name']}", group) for group in own]
            rivals = (*horizon["members"], *horizon["baselines"])
            parts = [("model", *group) for group in groups]
            parts += [(rival["name"], "all", rival) for rival in rivals]
            parts += [(s["name"], "with the score", s) for s in horizon.get("scores", ())]
            for whose, group, found in parts:
                where = {"outcome": outcome, "days": horizon["days"], "of": whose, "group": group}
                size: Any = found if "landmarks" in found else {**result, **horizon}
                where |= {key: _count(size[key]) for key in ("landmarks", "events")}
                measured = [{"metric": key, **found[key]} for key in keys if found.get(key)]
                for row in measured or [{"metric": None, **_NOTHING}]:
                    yield where | row | {"note": found["note"]}


def _thresholds(shown: Summary) -> Iterator[dict[str, Any]]:
    for outcome, result in shown.metrics["outcomes"].items():
        for horizon in performance.with_thresholds(result):
            for row in horizon["thresholds"]:
                where = {"outcome": outcome, "days": horizon["days"], "threshold": row["threshold"]}
                for key in ("alerted", "sensitivity", "specificity", "ppv", "net_benefit"):
                    yield where | {"metric": key, **(row[key] or _NOTHING)}


def _tables(study: Study, shown: Summary) -> Iterator[tuple[str, str, pl.DataFrame]]:
    """Those of the overview, each with the stem of its file and its title."""
    limit, suffixes = shown.min_count, _suffixes(shown)
    yield "table1_by_split", "Table 1, by split", table_one.by_split(study.subjects, limit)
    for number, (name, suffix) in enumerate(suffixes.items()):
        within = longest_days(shown.task, name)
        table = table_one.by_outcome(study.subjects, number, within, limit)
        yield f"table1_by_outcome{suffix}", f"Table 1, by {name} at {days([within])}", table
    if not shown.evaluated and (sizes := list(sample_size.rows(shown, study.subjects.predictors))):
        yield "sample_size", "Riley's criteria for the sample's size", _frame(sizes)


def _overview(shown: Summary, first: FirstPage, parts: Sequence[str]) -> str:
    verdicts = (
        f"{each.headline}. {each.explanation}" for each in (first.data, first.model) if each
    )
    lines = [first.question, *verdicts, *first.cautions, *first.results, notice(shown.min_count)]
    title = f"# Study: {markdown_text(shown.task['name'])} (run {shown.run})"
    return paragraphs(title, *(markdown_text(line) for line in lines if line), *parts)


def _section(title: str, rows: pl.DataFrame) -> str:
    body = markdown_table(rows.columns, rows.cast(pl.String).fill_null("").rows())
    return f"## {markdown_text(title)}\n\n{body}"


def manuscript(study: Study) -> dict[str, str]:
    """The overview comes last."""
    first, shown = first_page(study.summary), without_small_counts(study.summary)
    files, parts, pictures = {}, [], ["## Figures"]
    for stem, title, rows in _tables(study, shown):
        files[f"{stem}.csv"] = _csv(rows)
        parts.append(_section(title, rows))
    results = {"metrics": _metrics(shown), "thresholds": _thresholds(shown)}
    for stem, rows in {**{s: _frame([*own]) for s, own in results.items()}, **study.model}.items():
        if len(rows):
            files[f"{stem}.csv"] = _csv(rows)

    def add_figure(stem: str, svg: str, rows: pl.DataFrame, caption: str) -> None:
        files[f"figures/{stem}.svg"], files[f"figures/{stem}.csv"] = svg, _csv(rows)
        pictures.append(f"![{stem}](figures/{stem}.svg)\n\n{markdown_text(caption)}")

    cohort = {} if shown.evaluated else shown.cohort or {}
    add_figure("flow", *_flow(shown.attrition or (), cohort), "Cohort flow.")
    for each in (each for each in shown.by_outcome or () if each["attrition"][1:]):
        steps = each["attrition"].copy()
        steps[0] = {**steps[0], "rule": f"eligible for {each['name']}"}
        flow = _flow(steps, each["cohort"] if cohort else {})
        add_figure(f"flow{_suffixes(shown)[each['name']]}", *flow, f"At risk of {each['name']}.")
    for stem, figure in _figures(study, shown):
        if figure:
            caption = f"{figure.title}. {figure.caption}"
            add_figure(stem, standalone(figure), _frame(figure.rows), caption)

    known = tripod.answers(shown, first, files)
    items = [(item, asked, known.get(item, "").strip()) for item, asked in tripod.ITEMS.items()]
    checklist = pl.DataFrame(items, ["item", "question", "answer"], orient="row")
    files["tripod_ai.csv"] = _csv(checklist)
    parts += [*pictures, _section("TRIPOD+AI", checklist)]
    return files | {OVERVIEW: _overview(shown, first, parts)}
