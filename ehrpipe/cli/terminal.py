"""What the commands print. Text from data stays text: no markup, and no control characters."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ehrpipe.facts import Estimate, ModelFacts
from ehrpipe.progress import Meter
from ehrpipe.report.formatting import counted, visible

if TYPE_CHECKING:
    import polars as pl

    from ehrpipe.results.summary import Summary  # slow to import, and --help needs none


def show(text: str, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    safe = visible(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(safe, file=stream, flush=True)
    except BrokenPipeError:
        # The reader has left, as `head` does. The command still finishes, with its own exit code.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _estimate(name: str, estimate: Estimate) -> str:
    low, high = estimate["low"], estimate["high"]
    interval = "" if low is None or high is None else f" ({low:.3f} to {high:.3f})"
    return f"{name} {estimate['value']:.3f}{interval}"


def _metrics(summary: "Summary") -> list[str]:
    from ehrpipe.report.performance import horizons, left_out

    if not (summary.metrics and summary.model):
        return []
    lines = [summary.model["reason"]] if "reason" in summary.model else []
    for horizon in horizons(summary):
        figures = {
            "concordance": horizon["concordance"],
            "AUC": horizon["auc"],
            "Brier": horizon["brier"],
        }
        found = [_estimate(name, estimate) for name, estimate in figures.items() if estimate]
        lines.append(f"Held out, {horizon['title']}: {', '.join(found) or horizon['note']}")
    return lines + [f"  warning: {line}" for line in left_out(summary)]


def _counts(summary: "Summary") -> list[str]:
    """None are kept of rows that were scored in memory."""
    totals = [summary.rows] if summary.rows else summary.ledger.values()
    if not totals:
        return []
    read, kept = (sum(rows[key] for rows in totals) for key in ("read", "kept"))
    return [
        ", ".join(counted(n, name) for name, n in summary.totals.items()),
        f"Rows: {read:,} read = {kept:,} kept + {read - kept:,} set aside",
    ]


def show_summary(summary: "Summary", places: Mapping[str, Path | str]) -> None:
    from ehrpipe.report import pretrained_skill
    from ehrpipe.report.findings import MISLEADING
    from ehrpipe.report.performance import contamination
    from ehrpipe.results.wording import describe_checks

    statuses = [check["status"] for check in summary.checks]
    warnings = [check for check in summary.checks if check["status"] == "warn"]
    warnings.sort(key=lambda check: check["category"] not in MISLEADING)
    lines = [
        "",
        *_counts(summary),
        f"Checks: {statuses.count('pass')} pass, {len(warnings)} warn, "
        f"{statuses.count('not_applicable')} not applicable",
        *(f"  warning: {line}" for line in describe_checks(warnings)),
    ]
    if pretrained := pretrained_skill.facts_of(summary):
        lines += [pretrained_skill.described(pretrained), pretrained_skill.skill(pretrained)]
    if summary.command in ("run", "train") and "pretraining_note" in (summary.model or {}):
        lines.append((summary.model or {})["pretraining_note"])
    lines += _metrics(summary)
    if summary.as_of_in_words:
        lines.append(summary.as_of_in_words)
    if summary.metrics and (doubt := contamination(summary)):
        lines.append(f"  warning: {doubt}")
    show("\n".join([*lines, *(f"{name}: {path}" for name, path in places.items())]))


def show_run(summary: "Summary", out: Path) -> None:
    places = {}
    if summary.model:
        places = {
            "Model": out / summary.model["folder"],
            "Predictions": out / "predictions.parquet",
        }
    show_summary(summary, places | {"Report": out / "report.html"})
    decision = (summary.model or {}).get("promotion")
    if summary.model and decision and summary.model["run"] == summary.run:
        in_use = "uses" if decision["action"] == "promoted" else "does not use"
        show(f"Scoring {in_use} this model: {decision['reason']}")


def show_zip(model: ModelFacts, to: Path, warnings: Sequence[str] = ()) -> None:
    from ehrpipe.report.card import privacy_warnings, site_rates

    warned = (f"  warning: {line}" for line in (*warnings, *privacy_warnings(model["privacy"])))
    wrote = f"Wrote {to}: the model of run {model['run']}, with its card in model-card.md"
    show("\n".join([*site_rates(model), wrote, *warned]))


def show_table(title: str, rows: "pl.DataFrame", limit: int | None) -> None:
    def cell(value: object) -> str:
        if value is None or isinstance(value, float):
            return "" if value is None else f"{value:g}"
        return str(value).replace("\n", "\\n").removesuffix(".999999")

    shown = rows if limit is None else rows.head(limit)
    lines = [rows.columns, *([cell(value) for value in row] for row in shown.rows())]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    if len(rows) > len(shown):
        table.append(f"... {len(rows) - len(shown):,} more; --all shows them")
    show("\n".join([f"{title} ({len(rows):,})", *(f"  {line}" for line in table), ""]))


class _Lines(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._started = time.monotonic()

    def line(self, record: logging.LogRecord) -> str:
        return f"[{time.monotonic() - self._started:5.1f}s] {record.getMessage()}"

    def emit(self, record: logging.LogRecord) -> None:
        show(self.line(record), error=True)


class _Bars(_Lines):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        self.setLevel(logging.DEBUG)
        self._tasks: dict[int, progress.TaskID] = {}
        self._bars = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )

    def emit(self, record: logging.LogRecord) -> None:
        meter = getattr(record, "meter", None)
        if isinstance(meter, Meter):
            self._draw(meter)
        elif record.levelno >= logging.INFO:
            self._bars.console.out(visible(self.line(record)), highlight=False)

    def _draw(self, meter: Meter) -> None:
        text = visible(str(meter))
        if id(meter) not in self._tasks:
            self._tasks[id(meter)] = self._bars.add_task(text, total=meter.total)
            self._bars.start()
        self._bars.update(self._tasks[id(meter)], completed=meter.done, description=text)
        if meter.finished:
            self._bars.remove_task(self._tasks.pop(id(meter)))
        if not self._tasks:
            self._bars.stop()

    def close(self) -> None:
        self._bars.stop()  # gives the cursor back
        super().close()


@contextmanager
def showing_progress() -> Iterator[None]:
    """The library's log: as bars on a terminal where rich is installed, or as plain lines."""
    handler = _Lines()
    if sys.stderr.isatty():
        with suppress(ImportError):
            handler = _Bars()
    logger = logging.getLogger("ehrpipe")
    level, propagate = logger.level, logger.propagate
    logger.setLevel(handler.level)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()
