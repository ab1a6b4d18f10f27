import polars as pl
import pytest

from ehrpipe.config.layers import combine, override_layer, preset_layer, task_layer
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Outcome, Task
from ehrpipe.errors import UsageError
from ehrpipe.validation.cohort_checks import split_measures
from ehrpipe.validation.task_codes import unmatched_values
from tests.deliveries import checks, deliver, refused, run, validate
from tests.engine import refusal, small_study

SITES = "source.visits.attributes=[site]"
NO_TUNING = "splits.tuning=0"
TABLES = {
    "subjects": "id,birth,death\na,1950-01-01,2020-01-20\nb,1950-01-01,\nc,1950-01-01,",
    "visits": """
        id,visit,start,end,site
        a,1,2020-01-01,2020-01-05,North
        a,2,2020-01-09,2020-01-10,South
        b,3,2020-01-01,2020-01-09,North
        c,4,2020-01-11,2020-01-12,South""",
}


def splits(study):
    return dict(study.labels.select("source_visit_id", "split").rows())


def test_landmarks_from_the_date_are_held_out_and_the_rest_are_censored_there(tmp_path):
    cut = "splits.held_out_from=2020-01-10"
    study = small_study(tmp_path, "outcome: death", cut, NO_TUNING, **TABLES)
    assert splits(study) == {"1": "train", "2": "held_out", "3": "train", "4": "held_out"}
    assert study.fates() == [(4, 0), (10, 1), (0, 0), (30, 0)]
    assert study.labels["is_new_subject"].to_list() == [False, False, False, True]


def test_a_record_after_the_date_does_not_lengthen_earlier_follow_up(tmp_path):
    settings = ("splits.held_out_from=2020-01-09", "source.follow_up_ends=last_record")
    assert small_study(tmp_path, "outcome: death", *settings, **TABLES).fates()[0] == (0, 0)


def test_a_held_out_site_takes_its_subjects_other_landmarks_out_of_the_study(tmp_path):
    site = "splits.held_out_where={site: [south]}"
    study = small_study(tmp_path, "outcome: death", SITES, site, NO_TUNING, **TABLES)
    assert splits(study) == {"2": "held_out", "3": "train", "4": "held_out"}


def test_subjects_go_by_their_first_value_of_an_attribute(tmp_path):
    seen = set()
    for seed in range(4):
        settings = ("splits.by=site", "splits.held_out=0.5", f"splits.seed={seed}")
        found = splits(small_study(tmp_path, "outcome: death", SITES, *settings, **TABLES))
        assert found["1"] == found["2"] == found["3"]
        seen.add(found["1"] == found["4"])
    assert False in seen


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("splits.by=sight", '"sight" is no attribute. Did you mean "site"'),
        ("splits.held_out_from=10/01/2020", "is no date. Write it as YYYY-MM-DD"),
        ("splits={held_out_from: 2020-01-01, held_out_where: {site: A}}", "not both"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, setting, message):
    with pytest.raises(UsageError, match=message):
        small_study(tmp_path, "outcome: death", SITES, setting, **TABLES)


@pytest.mark.slow
def test_an_empty_split_fails_and_shifted_dates_are_no_temporal_validation(tmp_path):
    data = deliver(tmp_path / "data", **TABLES)
    message = refusal(data, "splits.held_out_from=2030-01-01")
    assert "The held_out split is empty: splits.held_out_from is 2030-01-01" in message

    shifted = {name: text.replace("2020-", "2150-") for name, text in TABLES.items()}
    data = deliver(tmp_path / "shifted", **shifted)
    result = validate(data, tmp_path / "other", "splits.held_out_from=2150-01-10", NO_TUNING, SITES)
    assert checks(result.summary)["dates_not_shifted"][0] == "warn"
    assert result.summary["validation"].startswith("Internal validation")
    assert result.labels().columns[-3:] == ["outcome", "source_visit_id", "site"]


@pytest.mark.slow
def test_batches_of_a_split_by_date_hold_its_own_landmarks_and_no_later_visit(tmp_path):
    data = deliver(tmp_path / "data", **TABLES)
    settings = ("splits.held_out_from=2020-01-10", NO_TUNING, "execution.partitions=1")
    prepared = run("prepare", data, tmp_path / "out", *settings)
    for split, rows, visits in (("train", [0, 2], 2), ("held_out", [1, 3], 3), ("tuning", [], 0)):
        batches = list(prepared.batches(split))
        assert sorted(n for batch in batches for n in batch.label_index.tolist()) == rows
        assert sum(int((batch.visit_ids.amax(1) + 1).sum()) for batch in batches) == visits


@pytest.mark.slow
def test_a_site_or_kind_that_no_row_has_warns_and_fails_if_it_looks_misspelt(tmp_path):
    settings = (
        SITES,
        NO_TUNING,
        "execution.partitions=2",
        "source.visits.kind=site",
        "splits.held_out_where={site: [SOUTH, Suoth]}",
        "task.eligibility.visit_kinds=[north, south]",
        "task.outcome={event: next_visit, visit_kinds: [South, West]}",
    )
    checked = validate(deliver(tmp_path / "data", **TABLES), tmp_path / "out", *settings)
    (check,) = (one for one in checked.summary["checks"] if one["name"] == "listed_values_found")
    assert (check["status"], check["failed"], check["total"]) == ("warn", 2, 6)
    assert check["detail"] == (
        '"West" in task.outcome.visit_kinds; "Suoth" in splits.held_out_where.site'
    )
    slip = "task.outcome={event: next_visit, visit_kinds: [South, Nroth]}"
    assert "listed_values_found" in refused(tmp_path / "data", tmp_path / "out", *settings, slip)


@pytest.mark.parametrize(
    ("cases", "fails"),
    [(["held_out"] * 3, True), (["held_out"] * 2, False), (["held_out"] * 3 + ["tuning"], False)],
)
def test_an_outcome_that_is_only_ever_held_out_cannot_be_learnt(cases, fails):
    rows = pl.DataFrame({"split": cases, "event": 1}).with_row_index("subject")
    task = Task(name="t", outcome=Outcome(event="death"))
    (measure,) = split_measures(task, SplitSettings(), {}, [rows], shifted_dates=False)
    assert measure.failed and measure.advisory != fails


def test_only_a_presets_own_kinds_of_visit_may_be_absent():
    typo = override_layer(["source.visits.inpatient_kinds=[9201, 262, 9210]"])
    source = combine([preset_layer("omop"), task_layer("readmission"), typo]).source
    kinds = source.visits.inpatient_kinds
    task = Task(name="t", outcome=Outcome(event="next_visit", visit_kinds=kinds))
    stays = pl.LazyFrame({"kind": ["9201"]})
    (measure,) = unmatched_values(source, task, SplitSettings(), "omop", [stays])
    assert (measure.failed, measure.detail) == (1, '"9210" in source.visits.inpatient_kinds')
