"""Whose traits the vocabulary is fitted to."""

import pytest

from tests.deliveries import deliver
from tests.engine import Study

PEOPLE = """
    id,birth,death,day,trait,split
    a,1950-01-01,,2020-01-01,EARLY,train
    b,1950-01-01,,2022-01-01,LATE,train
    c,1950-01-01,,2020-01-01,UNSEEN,held_out
"""
SETTINGS = (
    "source.events={traits: {file: subjects, code: trait, static: true}, events: null}",
    "task={name: t, outcome: death, landmarks: {file: subjects, time: day}}",
)
BY_FILE, BY_DATE = "source.splits.file=subjects", "splits.held_out_from=2021-01-01"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([BY_FILE, "source.visits=null"], {"EARLY", "LATE"}),
        ([BY_FILE], {"EARLY", "LATE"}),
        ([BY_DATE, "splits.tuning=0"], {"EARLY"}),
        ([BY_DATE, "splits.tuning=0", "source.visits=null"], {"EARLY", "LATE", "UNSEEN"}),
    ],
)
def test_a_subject_of_train_needs_a_visit_only_where_visits_tell_who_came_after_the_cut(
    tmp_path, settings, expected
):
    study = Study(deliver(tmp_path, subjects=PEOPLE), *SETTINGS, *settings)
    assert set(study.chain.vocabulary.traits) == expected
