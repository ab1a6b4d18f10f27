from dataclasses import replace

import pytest
from ehrpipe.schemas.reasons import FAULTS, NAMES

from ehrpipe.report import findings, performance
from ehrpipe.report.formatting import share
from tests.evaluation.cohorts import METRICS
from tests.report.summaries import (
    check,
    decided,
    estimate,
    horizon,
    page,
    stopped,
    trained,
    validated,
)


def in_order(text: str, *phrases: str) -> bool:
    places = [text.index(phrase) for phrase in phrases]
    return places == sorted(places)


def test_the_verdict_and_the_actions_come_first_and_the_sign_off_last() -> None:
    assert list(page(trained(horizon(30))).sections) == [
        *("head", "verdict", "actions", "ledger", "cohort", "task", "performance", "model-card"),
        *("checks", "provenance", "sign-off", "footer"),
    ]


@pytest.mark.parametrize("summary", [stopped, validated, trained, decided])
def test_every_link_leads_to_a_section_of_the_page(summary) -> None:
    shown = page(summary())
    links = {attributes["href"] for tag, attributes in shown.elements if tag == "a"}
    assert links and links <= {f"#{name}" for name in shown.sections}


def test_a_clean_delivery_needs_no_action() -> None:
    sections = page(validated()).sections
    assert "The data passed validation None of" in sections["verdict"]
    assert "Nothing. No check failed or warned." in sections["actions"]
    assert "performance" not in sections


def test_failures_come_before_warnings_that_mislead_and_those_before_the_rest() -> None:
    checks = [
        check("padding", "warn", 9, 10),
        check("missing_code:labs", "warn", 1, 10),
        check("after_death:labs", "warn", 2, 10),
        check("new_codes", "warn", 5, 10),
        check("telling_code", "warn", 1, 1000),
        check("rows_lost:labs", "fail", 5, 10),
        check("before_birth:labs", "pass", 0, 10),
    ]
    sections = page(validated(status="failed", checks=checks)).sections
    assert "The data failed validation 1 check failed." in sections["verdict"]
    names = ("rows_lost", "telling_code", "new_codes", "after_death", "missing_code", "padding")
    assert in_order(sections["actions"], *names)
    assert "before_birth" not in sections["actions"]
    assert all(one["title"] in sections["checks"] for one in checks)


def test_a_finding_gives_both_counts_the_share_and_the_detail_of_each_table_and_one_remedy() -> (
    None
):
    labs = check("missing_code:labs", "warn", 1, 2_000_000, "Most are in labs-2.csv.")
    shown = page(validated(checks=[labs, check("missing_code:drugs", "warn", 3, 12)]))
    actions = shown.sections["actions"]
    assert "labs not so for 1 of 2,000,000 rows (0.000050%) Most are in labs-2.csv." in actions
    assert "drugs not so for 3 of 12 rows (25.0%)" in actions
    assert actions.count("Fill in the code, or filter such rows out with where") == 1
    assert "The data passed validation with 2 warnings" in shown.sections["verdict"]


def test_a_check_that_could_not_be_made_is_a_failure_with_no_counts() -> None:
    checks = [check("expectation:ages", "error", 0, 5)]
    sections = page(validated(status="failed", checks=checks)).sections
    assert "1 check could not be made" in sections["verdict"]
    assert "expectation:ages could not be checked" in sections["actions"]


@pytest.mark.parametrize(
    ("part", "whole", "written"),
    [
        (0, 7, "0%"),
        (1, 10**9, "0.00000010%"),
        (1, 300, "0.33%"),
        (1, 3, "33.3%"),
        (10**6 - 1, 10**6, "over 99.9%"),
        (7, 7, "100%"),
        (0, 0, "\N{EN DASH}"),
    ],
)
def test_only_none_is_0_percent_and_only_all_is_100(part: int, whole: int, written: str) -> None:
    assert share(part, whole) == written


def test_a_run_that_stopped_early_says_why_and_claims_no_counts() -> None:
    sections = page(stopped()).sections
    assert "The visits table is missing." in sections["actions"]
    assert "Nothing." not in sections["actions"]
    assert "stopped before rows were counted" in sections["ledger"]
    assert "stopped before a cohort was built" in sections["cohort"]
    assert "Patients" not in sections["verdict"]


def test_the_report_and_the_reader_agree_on_what_a_fault_is() -> None:
    assert set(NAMES) - set(findings.NO_FAULTS) == set(findings.FAULTS) == set(FAULTS)


def test_the_report_shows_every_metric_that_is_measured() -> None:
    assert {metric.key for metric in performance.METRICS} == set(METRICS)


def test_the_ledger_tells_faults_from_other_rows_and_its_share_leaves_filtered_rows_out() -> None:
    rows = {"read": 200, "kept": 90, "set_aside": {"filtered": 100, "after_death": 4, "static": 6}}
    text = page(validated(ledger={"labs": rows})).sections["ledger"]
    assert "200 read = 90 kept + 4 faulty + 106 set aside with no fault" in text
    assert "labs 200 90 4 4.0% 4 after_death 106 100 filtered 6 static" in text
    assert "faulty_rows.csv" in text and "rejects.parquet" in text


def test_a_ledger_that_does_not_balance_is_never_said_to() -> None:
    text = page(validated(ledger={"labs": {"read": 9, "kept": 8, "set_aside": {}}})).text
    assert "does not balance" in text and "Every row is accounted for" not in text


def test_the_cohort_is_shown_with_its_attrition_task_and_censoring_rule() -> None:
    sections = page(validated()).sections
    step = "removes 2 subjects and 7 landmarks Alive on the day after 30 subjects, 60 landmarks"
    assert step in sections["cohort"]
    assert "With the outcome 5 (25.0%)" in sections["cohort"]
    assert "Censoring rule Follow-up ends on 2029-12-31." in sections["task"]
    assert "Landmarks at risk 60 57 53 51 47 44" in sections["task"]


def test_the_report_records_its_inputs_and_says_what_it_discloses() -> None:
    sections = page(validated()).sections
    assert "read 1 2 files changed" in sections["provenance"]
    assert f"patients.csv {'ab' * 32}" in sections["provenance"]
    assert "Signature" in sections["sign-off"]
    assert "no subject ID, and no cell value but codes and units" in sections["footer"]
    assert "does show small counts" in sections["footer"]


@pytest.mark.parametrize(
    ("at_30", "at_365", "statement"),
    [
        ("better", "better", "the model beats “boosting”."),
        ("better", "no clear difference", "the model beats “boosting” at some horizons only."),
        ("no clear difference", "worse", "the model does not beat “boosting”."),
        ("worse", "worse", "the model loses to “boosting”."),
        (None, None, "The model was compared with no baseline."),
    ],
)
def test_the_report_says_plainly_whether_the_model_beats_a_baseline(
    at_30: str | None, at_365: str | None, statement: str
) -> None:
    summary = trained(horizon(30, boosting=at_30), horizon(365, boosting=at_365))
    assert statement in page(summary).sections["performance"]


def test_a_comparison_has_its_paired_interval_or_the_reason_for_none() -> None:
    text = page(trained(horizon(30, ages="better", boosting=None))).sections["performance"]
    assert "The model is better at 30 days." in text
    assert "+0.100 (+0.050 to +0.150) better" in text
    assert "scikit-learn is not installed." in text


def test_a_horizon_or_group_with_too_few_events_has_a_note_in_place_of_numbers() -> None:
    sections = page(trained(horizon(30, "Too few events: 2."), horizon(365))).sections
    assert "No metrics at 30 days. Too few events: 2." in sections["performance"]
    assert "0.750 (0.700 to 0.800)" in sections["performance"]
    assert "age 80+ 3 1 Too few events in this group." in sections["performance"]
    assert "Calibration at 365 days" in sections["performance"]
    assert "Calibration at 30 days" not in sections["performance"]
    assert "Performance at 30 days could not be measured." in sections["model-card"]


def test_a_model_with_no_metric_at_all_is_said_to_be_of_unknown_worth() -> None:
    shown = page(trained(horizon(30, "Too few events: 2.", boosting=None)))
    assert "How well the model predicts the outcome is unknown" in shown.sections["verdict"]
    assert "AUC" not in shown.text


@pytest.mark.parametrize("borrowed", [True, False])
def test_the_model_card_owns_up_to_an_encoder_from_another_model(borrowed: bool) -> None:
    summary = trained(horizon(30))
    summary.model.update(from_another_model=borrowed, frozen_encoder=borrowed)
    card = page(summary).sections["model-card"]
    for words in ("that of another model", "were left unchanged"):
        assert (words in card) == borrowed


def test_the_model_card_gives_each_outcomes_offsets() -> None:
    summary = trained(horizon(30))
    summary.model["recalibration"]["by_outcome"] = {"death": [0.5, 0.0], "bleed": [0.25, 0.125]}
    offsets = "+0.500 for death, +0.250 for bleed and +0.125 for what competes with bleed."
    assert offsets in page(summary).sections["model-card"]


def test_the_model_card_says_what_the_model_is_and_is_not_for() -> None:
    card = page(trained(horizon(30))).sections["model-card"]
    assert "for research. It is not validated for care" in card
    assert "Trained on 20 landmarks of 10 subjects" in card
    assert "Follow-up ends on 2029-12-31." in card
    assert "Logit offset: \N{MINUS SIGN}0.250 for the outcome." in card
    assert in_order(card, "Learning curves: pretraining", "Learning curves: survival")


@pytest.mark.parametrize(("ratio", "said"), [(1.3, ["too low"]), (0.7, ["too high"]), (1.01, [])])
def test_the_model_card_admits_risks_of_the_wrong_size(ratio: float, said: list[str]) -> None:
    card = page(trained(horizon(30) | {"observed_expected": estimate(ratio)})).sections[
        "model-card"
    ]
    assert [words for words in ("too low", "too high") if words in card] == said


def test_a_suspected_leak_is_a_limit_of_the_model() -> None:
    summary = trained(horizon(30), checks=[check("telling_code", "warn", 1, 40)])
    assert "“No single code gives the outcome away” did not hold" in page(summary).text


def test_a_scoring_report_counts_the_scores_and_points_to_its_own_faulty_rows() -> None:
    summary = trained(command="predict", metrics={}, scored=17, outcomes=None, follow_up=None)
    sections = page(replace(summary, cohort=None, by_outcome=None)).sections
    assert "Scored: 17 predictions." in sections["verdict"]
    assert ".faulty_rows.csv" in sections["ledger"] and "rejects.parquet" not in sections["ledger"]
    assert "not validated for care" in sections["model-card"]


@pytest.mark.parametrize("action", ["promoted", "refused"])
def test_the_verdict_says_so_where_scoring_does_not_use_the_new_model(action: str) -> None:
    summary = trained(horizon(30))
    summary.model["promotion"] = {"action": action, "reason": "It is worse."}
    said = "Scoring does not use this model. It is worse." in page(summary).sections["verdict"]
    assert said == (action == "refused")


def test_each_entry_of_a_code_set_is_shown_with_its_matches() -> None:
    entries = [{"entry": "428", "subjects": 3}, {"entry": "I50", "subjects": 0}]
    sets = [{"place": "task.outcome", "name": "heart failure", "entries": entries}]
    for min_count, few in ((1, "3"), (11, "<11")):
        text = page(validated(code_sets=sets, min_count=min_count)).sections["cohort"]
        assert f"task.outcome : 1 of 2 matched Entry Subjects 428 {few} I50 0" in text


def test_the_model_card_lists_only_what_the_model_reads() -> None:
    summary = trained(horizon(30), task=stopped().task | {"excluded": ["age", "DX//I50*"]})
    summary.model["fitted"] = {"linear": {"folds": 1, "landmarks": 5, "available": 5}}
    card = page(summary).sections["model-card"]
    assert "reads codes, the order of visits" in card and ", on sex, the times" in card
    assert "Hidden from the model age and DX//I50*, also from" in card
