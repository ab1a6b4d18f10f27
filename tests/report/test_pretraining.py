from dataclasses import replace

from ehrpipe.model.pretrained.targets import FEWEST_SUBJECTS
from tests.report.summaries import horizon, markdown, page, trained, validated

FACTS = {
    "objective": "time_to_event",
    "device": "cpu",
    "size": "tiny",
    "parameters": 1234,
    "epochs": [{"phase": "pretraining", "epoch": 1, "train_loss": 2.0, "tuning_loss": 2.5}],
    "best_epoch": 1,
    "from_another_model": False,
    "targets": 5,
    "horizon_days": 365,
    "groups": [
        {"group": "[DEATH]", "targets": 1, "auc": 0.9, "prior_use_auc": 0.8},
        {"group": "<b>DX</b>", "targets": 3, "auc": 0.7, "prior_use_auc": 0.6},
    ],
}


def test_a_pretraining_has_its_groups_and_its_curve_but_no_cohort():
    summary = validated(command="pretrain", pretraining=FACTS)
    sections = page(summary).sections
    assert "cohort" not in sections and "task" not in sections
    assert "<b>DX</b> 3 0.700 0.600 Death 1 0.900 0.800" in sections["pretraining"]
    assert "Learning curves: pretraining" in sections["pretraining"]
    for text in (sections["verdict"], markdown(summary)):
        assert "over 4 targets is 0.750, against 0.650" in text


def test_a_model_shows_its_pretraining_and_what_came_of_it():
    summary = trained(horizon(30))
    assert "pretraining" not in page(summary).sections
    summary.model.update(pretraining=FACTS, pretraining_note="BEHRT started from nothing.")
    assert "BEHRT started from nothing." in page(summary).sections["pretraining"]


def test_no_group_is_named_that_may_have_fewer_subjects_than_the_least_count():
    summary = validated(command="pretrain", pretraining=FACTS)
    assert "DX" in page(replace(summary, min_count=FEWEST_SUBJECTS)).text
    assert "DX" not in page(replace(summary, min_count=FEWEST_SUBJECTS + 1)).text
    assert len(summary.pretraining["groups"]) == 2
