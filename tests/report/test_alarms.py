from ehrpipe.report.small_counts import TOO_FEW, without_small_counts
from tests.evaluation.cohorts import on_a_ward
from tests.report.summaries import decided, markdown, page, trained, validated


def alarms_of(summary):
    return summary.metrics["horizons"]["6h"]["alarms"]


def test_landmarks_inside_stays_are_judged_as_an_alarm_and_counted_in_stays():
    summary = trained(metrics=on_a_ward())
    sections, row = page(summary).sections, alarms_of(summary)["thresholds"][0]
    assert "A stay gets at most one alert." in sections["alarms"]
    assert "It watched 400 stays" in sections["alarms"]
    assert "with 100 episodes" in sections["alarms"]
    assert f"{100 * row['caught']['value']:.1f}%" in sections["alarms"]
    assert f"{24 * row['lead_days']['value']:.1f} (" in sections["alarms"]
    assert "No risk is this high" in sections["alarms"]
    assert "Group Stays Episodes" in sections["performance"]
    assert "Against “time in the stay”" in sections["performance"]
    assert "Alerts per 100 patient-days" in markdown(summary)


def test_other_landmarks_get_no_alarm():
    assert "alarms" not in page(decided()).sections


def test_hours_are_written_as_hours():
    text = page(trained(metrics=on_a_ward())).text
    assert "Calibration at 6 hours" in text
    assert "is better at 6 hours and 1 day" in text
    assert "Hours since the landmark" in text
    assert "0.25 day" not in text


def test_outcomes_with_horizons_of_their_own_are_named_beside_them():
    own = {"horizons_days": [0.5, 2], "outcome_horizons": {"sepsis": [0.5], "kidney": [2]}}
    text = page(trained(task=validated().task | own)).sections
    assert "12 hours (sepsis) and 2 days (kidney)" in text["task"]
    assert "12 hours (sepsis) and 2 days (kidney)" in text["model-card"]


def test_an_alarms_counts_and_shares_move_in_steps_and_a_small_cell_hides_its_row():
    summary = trained(metrics=on_a_ward(), min_count=11)
    true, shown = (
        alarms_of(each)["thresholds"] for each in (summary, without_small_counts(summary))
    )
    assert 0 < true[2]["alerts"] < 11
    assert (shown[2]["note"], shown[2]["caught"], shown[2]["caught_difference"]) == (
        TOO_FEW,
        None,
        None,
    )
    row = shown[0]
    assert row["episodes_caught"] % 11 == row["alerts"] % 11 == 0
    assert row["caught"]["value"] == row["episodes_caught"] / 99
    step = true[0]["alerts_per_100_days"]["value"] / true[0]["alerts"]
    assert round(row["alerts_per_100_days"]["value"] / step, 6) == row["alerts"]
    assert TOO_FEW in page(summary).sections["alarms"]


def test_many_landmarks_of_few_episodes_are_a_small_count():
    summary = trained(metrics=on_a_ward(), min_count=101)
    assert summary.metrics["horizons"]["6h"]["events"] > 101
    assert without_small_counts(summary).metrics["horizons"]["6h"]["auc"] is None
    assert "alarms" not in page(summary).sections
