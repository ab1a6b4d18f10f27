from ehrpipe.report.markdown import ledger_markdown, metrics_markdown, verdict_markdown
from tests.report.summaries import check, horizon, stopped, trained, validated


def test_the_verdict_lists_failures_before_warnings_and_no_check_that_passed() -> None:
    checks = [
        check("after_death:labs", "warn", 1, 8),
        check("before_birth:labs", "pass", 0, 8),
        check("rows_lost:labs", "fail", 8, 16),
    ]
    written = verdict_markdown(validated(status="failed", checks=checks))
    assert written.startswith("## The data failed validation")
    assert written.index("| Fail | rows_lost:labs | 8 of 16 rows (50.0%) |") < written.index(
        "| Warning | after_death:labs | 1 of 8 rows (12.5%) |"
    )
    assert "before_birth" not in written


def test_the_ledger_tells_faults_from_other_rows() -> None:
    rows = {"read": 1200, "kept": 1190, "set_aside": {"after_death": 4, "duplicate": 6}}
    written = ledger_markdown(validated(ledger={"labs": rows}))
    assert "| labs | 1,200 | 1,190 | 4 after_death | 6 duplicate |" in written
    assert "stopped before rows were counted" in ledger_markdown(stopped())


def test_metrics_come_with_intervals_notes_and_the_verdict_on_each_baseline() -> None:
    written = metrics_markdown(trained(horizon(30, "Too few."), horizon(365, boosting="worse")))
    assert "| AUC | 0.750 (0.700 to 0.800) |" in written
    assert "At 30 days: Too few." in written
    assert "the model loses to “boosting”." in written


def test_a_run_without_metrics_has_no_markdown_for_them() -> None:
    assert metrics_markdown(validated()) == ""
