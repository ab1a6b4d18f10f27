"""Small summaries written out here, and a reader of the page made from them."""

from dataclasses import replace
from functools import cache
from html.parser import HTMLParser
from typing import Any

import numpy as np

from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import ModelSettings
from ehrpipe.evaluation.attributes import Attribute
from ehrpipe.evaluation.horizons import Extras, measure
from ehrpipe.evaluation.importance import Inputs
from ehrpipe.facts import Term
from ehrpipe.report.markdown import ledger_markdown, metrics_markdown, verdict_markdown
from ehrpipe.report.page import render_report
from ehrpipe.results.summary import Summary
from ehrpipe.validation.checks import Measure, as_check
from tests.evaluation.cohorts import METRICS, draw_landmarks


def check(name: str, status: str, failed: int, total: int, detail: str = "") -> dict[str, Any]:
    return as_check(Measure(name, failed, total, detail), status)


def stopped(**changes: Any) -> Summary:
    """What a run has when it could not read its subjects or visits."""
    document = {
        "status": "failed",
        "verdict": "failed",
        "message": "The visits table is missing.",
        "run": "000007",
        "command": "validate",
        "ehrpipe": "1.2.3",
        "finished": "2030-01-02T03:04:05+00:00",
        "preset": None,
        "task": {
            "name": "mortality",
            "outcome": "Death.",
            "outcomes": ["mortality"],
            "landmarks": "At the end of each visit.",
            "at_visit_ends": True,
            "horizons_days": [30, 365],
        },
        "max_length": 100,
        **dict.fromkeys(["subjects", "deaths", "visits", "tokens", "landmarks", "outcomes"]),
        "reruns": {"read": {"ran": 1, "cached": 2, "why": ["files changed"]}},
        "ledger": {},
        "checks": [],
        "metrics": {},
        "model": None,
        "files": {"patients.csv": "ab" * 32},
    }
    return Summary(**document | changes)


def only_outcome(**incidence: Any) -> list[dict[str, Any]]:
    about = {"name": "mortality", "description": "Death.", "competing": None}
    return [about | {"attrition": [], "cohort": {}, "incidence": incidence}]


def validated(**changes: Any) -> Summary:
    split = {
        "subjects": 10,
        "landmarks": 20,
        "outcomes": 5,
        "competing": 0,
        "censored_early": 1,
        "female": 4,
        "median_age": 61.5,
        "median_visits_so_far": 2.0,
    }
    first = {"rule": "subjects kept", "subjects": 32, "landmarks": 67}
    last = {"rule": "alive on the day after", "subjects": 30, "landmarks": 60}
    return replace(
        stopped(
            status="passed",
            verdict=changes.get("status", "passed"),
            message=None,
            subjects=32,
            deaths=9,
            visits=67,
            tokens=500,
            landmarks=60,
            outcomes=15,
            vocabulary=40,
            follow_up="Follow-up ends on 2029-12-31.",
            ledger={"subjects": {"read": 32, "kept": 32, "set_aside": {}}},
            checks=[check("faulty_rows:subjects", "pass", 0, 32)],
            attrition=[
                first | {"subjects_removed": 0, "landmarks_removed": 0},
                last | {"subjects_removed": 2, "landmarks_removed": 7},
            ],
            cohort=dict.fromkeys(["train", "tuning", "held_out", "all"], split),
            histograms={
                "visits_per_subject": [[1, 20], [4, 12]],
                "tokens_per_visit": [[3, 60], [70, 7]],
                "tokens_per_subject": [[5, 28], [100, 1], [101, 3]],
                "visits_per_month": [[2029 * 12 + 4, 67]],
            },
            by_outcome=only_outcome(
                days=[0, 73, 146, 219, 292, 365],
                at_risk=[60, 57, 53, 51, 47, 44],
                outcome=[0, 0.05, 0.1, 0.15, 0.2, 0.25],
            ),
            validation="The held-out subjects are like the others.",
        ),
        **changes,
    )


def estimate(value: float, margin: float = 0.05) -> dict[str, float]:
    return {"value": value, "low": value - margin, "high": value + margin}


def horizon(days: int, note: str | None = None, **verdicts: str | None) -> dict[str, Any]:
    gains = {"better": 0.1, "worse": -0.1, "no clear difference": 0.01}
    metrics = dict.fromkeys(METRICS, None if note else estimate(0.75))
    too_few = {"note": "Too few events in this group.", **dict.fromkeys(METRICS)}
    return {
        "days": days,
        "events": 12,
        "note": note,
        **metrics,
        "calibration": [] if note else [{"predicted": 0.2, "observed": 0.15, "landmarks": 20}],
        "groups": [
            {"name": "first landmark", "landmarks": 10, "events": 10, "note": note, **metrics},
            {"name": "age 80+", "landmarks": 3, "events": 1, **too_few},
        ],
        "members": [],
        "baselines": [
            {
                "name": name,
                "note": None if verdict else "scikit-learn is not installed.",
                "auc": estimate(0.7) if verdict else None,
                "brier": estimate(0.2) if verdict else None,
                "auc_difference": estimate(gains[verdict]) if verdict else None,
                "verdict": verdict,
            }
            for name, verdict in verdicts.items()
        ],
    }


def trained(*horizons: dict[str, Any], **changes: Any) -> Summary:
    found = {"landmarks": 20, "subjects": 10, "horizons": {str(h["days"]): h for h in horizons}}
    losses = {"epoch": 1, "train_loss": 0.7}
    return replace(
        validated(
            status=changes.get("status", "passed"),
            command="run",
            metrics=found | {"outcomes": {"mortality": found}},
            model={
                "members": ["behrt"],
                "in_use": ["behrt"],
                "weights": {"behrt": 1.0},
                "reason": "The model in use is BEHRT.",
                "fitted": {},
                "device": "cpu",
                "parameters": 12_345,
                "best_epoch": 1,
                "from_another_model": False,
                "frozen_encoder": False,
                "held_out_seen": 0,
                "recalibration": {
                    "by_outcome": {"mortality": [-0.25]},
                    "note": "Fitted on tuning.",
                },
                "epochs": [
                    losses | {"phase": "pretraining", "tuning_loss": None},
                    losses | {"phase": "survival", "tuning_loss": 0.7},
                ],
                "settings": to_tree(ModelSettings().settled(0, on_gpu=False)),
                "folder": "store/train/abc",
                "run": "000007",
            },
        ),
        **changes,
    )


@cache
def _measured() -> dict[str, Any]:
    """Real results, on 600 landmarks with a known risk."""
    landmarks, risks = draw_landmarks(600)
    site = Attribute(
        "site", ["<i>North", "South", "Tiny clinic"], np.repeat([0, 1, 2], [300, 294, 6])
    )
    age = Attribute("age score", list(map(str, range(100))), landmarks.age_years)
    term = Term(code="DX//A41", description="<i>Sepsis</i>", kind="presence")
    inputs = Inputs([term], 1.0 * (risks[:, 0] > 0.3), landmarks.age_years[:, None])
    extras = Extras(lambda _: inputs, [0.2, 0.99], groups=[site], scores=[age])
    return measure(landmarks, risks, ["death"], [365], extras=extras)


def decided(**changes: Any) -> Summary:
    return trained(metrics=_measured(), **changes)


def markdown(summary: Summary) -> str:
    writers = (verdict_markdown, ledger_markdown, metrics_markdown)
    return "\n".join(write(summary) for write in writers)


class Page(HTMLParser):
    """The text that a reader sees, by section, and every element with its attributes."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.elements: list[tuple[str, dict[str, str | None]]] = []
        self._texts: dict[str, list[str]] = {"head": []}
        self.feed(html)
        self.sections = {k: " ".join(" ".join(v).split()) for k, v in self._texts.items()}
        self.text = " ".join(self.sections.values())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.elements.append((tag, dict(attrs)))
        if tag in ("section", "footer"):
            self._texts[dict(attrs).get("id") or tag] = []

    def handle_data(self, data: str) -> None:
        if self.cdata_elem != "style":
            self._texts[next(reversed(self._texts))].append(data)

    def tags(self) -> list[str]:
        return [tag for tag, _ in self.elements]


def page(summary: Summary) -> Page:
    return Page(render_report(summary))
