"""With report.min_count, no small count is shown, and none follows from those that are."""

import re
from dataclasses import is_dataclass, replace
from functools import cache
from typing import get_args, get_type_hints, is_typeddict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehrpipe import facts
from ehrpipe.report import small_counts
from ehrpipe.report.card import training_card
from ehrpipe.report.page import render_report
from ehrpipe.report.small_counts import coarse, rounded, without_small_counts
from ehrpipe.results.summary import Summary
from tests.report.summaries import check, decided, markdown, only_outcome, page, stopped, validated

NOUNS = r"(?:subject|landmark|visit|row|token|outcome|death|day visit)s?"


@cache
def shared():
    return page(decided(min_count=11))


@given(st.integers(0, 10**7), st.integers(1, 100))
def test_a_count_is_hidden_or_becomes_the_nearest_multiple_of_the_limit(number, limit):
    shown = coarse(number, limit)
    if 0 < number < limit:
        assert f"{shown:,}" == f"<{limit}"
    else:
        assert shown % limit == 0 and abs(shown - number) <= limit / 2


def delivery(lost):
    """Of 66 subjects, some are lost at each place where a count is shown."""
    kept = 66 - lost
    steps = validated().attrition
    steps[0] |= {"subjects": 66, "landmarks": 66}
    steps[1] |= dict.fromkeys(("subjects", "landmarks"), kept)
    steps[1] |= dict.fromkeys(("subjects_removed", "landmarks_removed"), lost)
    split = validated().cohort["all"] | {"landmarks": kept, "outcomes": lost, "female": kept}
    few = split | {"subjects": lost, "median_age": 50 + lost}
    return validated(
        min_count=11,
        subjects=kept,
        deaths=lost,
        day_visits=lost,
        ledger={"subjects": {"read": 66, "kept": kept, "set_aside": {"before_birth": lost}}},
        rows={"read": 67, "kept": kept},
        checks=[check("faulty_rows:subjects", "warn", lost, 66, f"{lost} before_birth")],
        attrition=steps,
        cohort={"train": split | {"subjects": kept}, "tuning": few, "all": split},
        histograms={"visits_per_subject": [[1, kept], [40 + lost, lost]]},
        by_outcome=only_outcome(
            days=[0, 100, 200, 365], at_risk=[66, kept, 33, lost], outcome=[0, lost / 66, 0.5, 0.5]
        ),
        files={f"patient-{n}.txt": "ab" for n in range(kept)},
    )


@pytest.mark.parametrize("write", [render_report, markdown])
def test_deliveries_that_differ_by_a_few_subjects_give_the_very_same_report(write):
    assert len({write(delivery(lost)) for lost in (1, 2, 5)}) == 1
    assert len({write(replace(delivery(lost), min_count=1)) for lost in (1, 2, 5)}) == 3


def test_a_hidden_count_has_no_share_and_the_ledger_is_still_held_to_balance():
    sections = page(delivery(3)).sections
    assert "not so for <11 of 66 rows What to do" in sections["actions"]
    assert "Every row is accounted for" in sections["ledger"]
    assert "Counts below 11 are hidden" in sections["verdict"]
    off = {"subjects": {"read": 66, "kept": 65, "set_aside": {}}}
    assert "does not balance" in page(replace(delivery(3), ledger=off)).text


def test_every_count_in_the_words_and_the_tables_of_a_model_is_a_multiple_of_the_limit():
    html = render_report(decided(min_count=11))
    in_words = re.findall(rf"(?<![<\d,.])(?<!per )(\d[\d,]*) {NOUNS}\b", shared().text)
    results = html[html.index('id="performance"') : html.index('id="model-card"')]
    in_cells = re.findall(r"<td>(?!365<)(\d[\d,]*)</td>", results)  # 365 is a day
    assert len(in_words) > 20 and len(in_cells) > 20
    assert {int(number.replace(",", "")) % 11 for number in in_words + in_cells} == {0}


def test_shares_and_curves_imply_no_count_but_a_multiple_of_the_limit():
    result = without_small_counts(decided(min_count=11)).metrics["outcomes"]["death"]
    horizon, implied = result["horizons"]["365"], []
    for row in (row for row in horizon["decision_curve"] if row["ppv"]):
        implied += [row["ppv"]["value"] * row["alerts"]]
        implied += [row["sensitivity"]["value"] * horizon["events"]]
    implied += [point["observed"] * point["landmarks"] for point in horizon["calibration"]]
    for group in result["risk_groups"]["groups"]:
        implied += [point["value"] * group["landmarks"] for point in group["observed"] or ()]
    steps = np.array(implied) / 11
    assert len(set(steps.round())) > 5 and steps == pytest.approx(steps.round())
    assert min(point["observed"] * point["landmarks"] for point in horizon["calibration"]) > 10


def test_a_value_that_few_subjects_have_is_not_named():
    assert "Tiny clinic" in page(decided()).text
    assert "Tiny clinic" not in shared().text and "North" in shared().text


def test_a_limit_above_the_number_of_outcomes_leaves_no_metric():
    shown = page(decided(min_count=500))
    assert "AUC" not in shown.text and "decisions" not in shown.sections


def test_counts_in_sentences_are_hidden_too():
    warning = "The model learnt from 3 of these 1,203 landmarks."
    evaluated = {"from": None, "learnt_from": 3, "warnings": [warning]}
    summary = decided(min_count=11, landmarks=1203, evaluated=evaluated)
    assert "learnt from <11 of these 1,199 predictions" in page(summary).sections["verdict"]
    assert "Only 3" not in page(stopped(min_count=11, message="Only 3 died.")).text
    refused = decided(min_count=11)
    refused.model["promotion"] = {"action": "refused", "reason": "It is worse on 7 stays."}
    assert "does not use this model" in page(refused).text and "7 stays" not in page(refused).text


def test_the_card_in_a_zip_hides_a_small_count_whatever_the_setting():
    summary = decided()
    summary.model["held_out_seen"] = 3
    privacy = {"rare": {}, "withheld": []}
    card = training_card(summary, {"source": {"events": {}}, "preset": None}, privacy)
    assert "learnt from &lt;11 subjects" in card


@settings(deadline=None, max_examples=50)
@given(st.dictionaries(st.integers(0, 500), st.integers(1, 40), min_size=1))
def test_a_histogram_keeps_its_shape_and_loses_its_extremes(counts):
    values = [value for value in sorted(counts) for _ in range(counts[value])]
    shown = small_counts._histogram(sorted(counts.items()), 11)
    middles = [values[start + 5] for start in range(0, len(values) - 10, 11)]
    assert [value for value, n in shown for _ in range(n // 11)] == middles


def plain_numbers(kind, key, seen):
    """The keys, at any depth, of the whole numbers that are not declared to be counts."""
    if kind is int:
        yield key
    elif is_typeddict(kind) or is_dataclass(kind):
        if kind not in seen:
            for name, own in get_type_hints(kind, include_extras=True).items():
                yield from plain_numbers(own, name, seen | {kind})
    elif kind != facts.Count:
        for inner in get_args(kind):
            yield from plain_numbers(inner, key, seen)


def test_each_whole_number_in_a_summary_is_a_count_or_known_to_count_no_patient():
    assert set(plain_numbers(Summary, "", set())) == {
        *("format_version", "max_length", "min_count", "partitions", "vocabulary", "ran", "cached"),
        *("parameters", "networks", "folds", "epoch", "best_epoch", "rare", "targets"),
    }


def test_every_total_is_rounded():
    totals = ("subjects", "deaths", "visits", "tokens", "landmarks", "outcomes", "scored")
    shown = without_small_counts(validated(min_count=11, **dict.fromkeys(totals, 40)))
    assert {getattr(shown, name) for name in totals} == {44}


def test_what_has_no_known_type_is_not_shown():
    rows = {"read": 40, "kept": 3, "undeclared": 3}
    assert rounded(rows, facts.Rows, 11).keys() == {"read", "kept"}
    with pytest.raises(TypeError, match="unknown"):
        rounded((3, 3), tuple[facts.Count, ...], 11)
