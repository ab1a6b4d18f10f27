"""`inputs.exclude` hides from every model, and changes no label."""

import numpy as np
import pytest
from polars.testing import assert_frame_equal

from ehrpipe import api
from tests.cohort.wards import IN_HOSPITAL, LANDMARKS, wards
from tests.deliveries import QUICK_MODEL, deliver, hospital, run
from tests.engine import Study, chain, refusal

EVENTS = "id,visit,code\na,v1,DX//I509\na,v1,DX//I10\na,,GENDER//F\na,,CARRIER\na,,SMOKER"
TRAITS = "source.events.events.untimed_is_static=true"


def test_what_is_excluded_reaches_no_vocabulary_or_shard_and_still_decides_eligibility(tmp_path):
    data = deliver(tmp_path, events=EVENTS)
    settings = (TRAITS, "source.subjects.sex=null", "task.eligibility.with_codes=DX//I509")
    settings += ("splits={tuning: 0, held_out: 0}",)
    whole = Study(data, *settings)
    study = Study(data, *settings, "inputs.exclude=[age, sex, CARRIER, DX//I50*]")
    assert_frame_equal(study.labels, whole.labels)
    assert study.labels["age", "sex"].rows() == [(69, "female")]
    assert study.inputs == [[["DX//I10"]]] and "DX//I509" not in study.chain.vocabulary.codes
    assert study.chain.vocabulary.traits == ("SMOKER",)
    assert not (study.chain.shard.ages.any() or study.chain.shard.sex.any())


@pytest.mark.parametrize("kind", LANDMARKS)
def test_every_code_can_be_excluded(tmp_path, kind):
    steps = chain(wards(tmp_path, 30), LANDMARKS[kind], *IN_HOSPITAL, "inputs.exclude=*")
    assert set(steps.tokens.frames["tokens"]["code"]) == {"[EMPTY]"}
    assert not steps.shard.holds("values")


@pytest.mark.parametrize(
    ("entry", "settings", "message"),
    [
        ("DX//I50", (), 'does not hide "DX//I509"'),
        ("I50*", (), 'does not hide "DX//I509"'),
        ("Sex", (), 'does not hide "sex"'),
        ("DX//I509", ("source.events.events.prefix_length=7",), "under another code"),
    ],
)
def test_an_entry_that_just_misses_fails_the_run(tmp_path, entry, settings, message):
    data = deliver(tmp_path, events=EVENTS)
    assert message in refusal(data, TRAITS, f"inputs.exclude={entry}", *settings)


def test_an_ancestor_cannot_be_excluded_in_place_of_its_codes(tmp_path):
    data = deliver(tmp_path, events="id,visit,code\na,v1,I509\na,v1,I10")
    settings = "source.events.events.ancestors=icd", "splits={tuning: 0, held_out: 0}"
    assert "is an ancestor" in refusal(data, *settings, "inputs.exclude=ICD-CHAPTER//*")


def test_an_entry_that_the_data_never_has_only_warns(tmp_path):
    study = Study(deliver(tmp_path), "inputs.exclude=[X, UNUSED]")
    assert study.checks["excluded_inputs_found"] == ("warn", 1, 2)


@pytest.mark.slow
def test_no_member_reads_what_is_excluded_in_training_or_in_scoring(tmp_path):
    data, out = hospital(tmp_path / "data", 400), tmp_path / "out"
    settings = (*QUICK_MODEL, "training.pretraining_epochs=1")
    trained = run("run", data, out, *settings, "inputs.exclude=[age, sex, SICK, WELL]")
    assert trained.summary["task"]["excluded"] == ["age", "sex", "SICK", "WELL"]
    subjects = data / "subjects.csv"
    subjects.write_text(subjects.read_text().replace("1950", "1930", 200))
    risks = [
        rows["risk_365d"].to_numpy() for rows in (trained.predictions(), api.predict(data, out))
    ]
    assert np.ptp(np.concatenate(risks)) < 1e-6
