"""The first page judges the data and the model apart, in a clinical board's words."""

import re

import pytest

from ehrpipe.report.first_page import first_page
from tests.report.summaries import (
    check,
    decided,
    estimate,
    horizon,
    markdown,
    page,
    stopped,
    trained,
    validated,
)

SOUND = {"observed_expected": estimate(1.0), "calibration_slope": estimate(1.0)}


def with_outcomes(**horizons):
    summary = trained(horizon(30))
    summary.task["outcomes"] = list(horizons)
    size = {"landmarks": 20, "subjects": 10}
    summary.metrics["outcomes"] = {n: size | {"horizons": {"30": h}} for n, h in horizons.items()}
    return summary


@pytest.mark.parametrize(
    ("changes", "tone", "words"),
    [
        ({"auc": estimate(0.4)}, "fail", "not shown to predict the outcome better than chance"),
        ({"auc": estimate(0.54)}, "fail", "Do not use these risks."),
        ({"observed_expected": estimate(1.4)}, "warn", "Its risks are too low"),
        ({"calibration_slope": estimate(0.5)}, "warn", "risks are too extreme"),
        ({"baselines": horizon(30, age="worse")["baselines"]}, "warn", "It is worse than “age”."),
        ({}, "pass", "higher risk than one without it 75 times in 100"),
    ],
)
def test_the_model_has_its_own_verdict_whatever_that_of_the_data(changes, tone, words):
    summary = trained(horizon(30) | SOUND | changes)
    first = first_page(summary)
    assert (first.data.tone, first.model.tone) == ("pass", tone)
    assert words in page(summary).sections["verdict"] and words in markdown(summary)
    assert first.model.headline in page(summary).sections["head"]


def test_a_suspected_leak_is_a_reservation():
    summary = trained(horizon(30) | SOUND, checks=[check("telling_code", "warn", 1, 40)])
    assert first_page(summary).model.headline.endswith("with reservations")


def test_a_good_outcome_cannot_hide_a_bad_one():
    summary = with_outcomes(death=horizon(30) | SOUND, stroke=horizon(30) | {"auc": estimate(0.4)})
    assert "not shown to predict stroke better" in first_page(summary).model.headline


def test_a_reservation_about_one_outcome_does_not_hide_that_the_others_are_sound():
    doubtful = horizon(30) | SOUND | {"observed_expected": estimate(1.4)}
    headline = first_page(with_outcomes(death=horizon(30) | SOUND, stroke=doubtful)).model.headline
    assert headline.endswith("death and stroke better than chance, with reservations for stroke")


@pytest.mark.parametrize("min_count", [1, 11])
def test_an_outcome_that_got_no_model_says_so(min_count):
    summary = trained(horizon(30, "Too few events."), min_count=min_count)
    few = summary.cohort["all"] | {"outcomes": 2}
    summary.by_outcome[0]["cohort"] = dict.fromkeys(summary.cohort, few)
    text = page(summary).sections["verdict"]
    assert "No model could be learnt for the outcome" in text and "it got no model" in text


def test_one_sentence_says_who_what_and_when_and_the_counts_are_the_studys_own():
    task = stopped().task | {"who": ["aged 65 or more", "has had no cancer"]}
    first = first_page(validated(task=task))
    assert first.question == (
        "For each patient who is aged 65 or more and has had no cancer, the study predicts the "
        "risk of death within 30 and 365 days, as estimated at the end of each visit."
    )
    assert list(first.counts.values()) == [10, 20, 5]  # the delivery has 32 subjects


def test_it_says_what_the_model_cannot_do_and_uses_no_term_of_the_trade():
    warning = "The model learnt from 3 of these 9 landmarks."
    evaluated = decided(evaluated={"from": None, "learnt_from": 3, "warnings": [warning]})
    for summary in (decided(), evaluated, trained(command="predict", metrics={}, scored=3)):
        text = page(summary).sections["verdict"]
        assert "What the model cannot do" in text
        assert not re.search("landmark|token|subject|horizon|censor", text, re.IGNORECASE)
