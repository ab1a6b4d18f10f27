"""Which model is current: promotion by rule and by hand, and rollback."""

import shutil

import pytest

import ehrpipe
from ehrpipe.commands import upkeep
from ehrpipe.errors import UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import PROMOTIONS, Folder
from tests.deliveries import CASES, LINEAR, hospital, run

pytestmark = pytest.mark.slow

GATE = "scoring.promotion=if_not_worse"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promotion")
    run("run", hospital(folder / "data"), folder / "out", *LINEAR, GATE)
    return folder


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first / "out", tmp_path / "out")


def states(out):
    return {line.run[-1]: line.state for line in ehrpipe.models(out)}


def scored_by(first, out):
    return ehrpipe.predict(first / "data", out)["model"][0][:6]


def test_a_worse_model_is_refused_stays_on_record_and_can_be_promoted_by_hand(first, out):
    # A vocabulary with no code leaves the model nothing to learn from.
    run("run", first / "data", out, *LINEAR, GATE, "vocabulary.min_count=10000")
    assert states(out) == {"1": "current", "2": "refused"}
    assert "It is clearly worse than run 000001" in ehrpipe.models(out)[1].reason
    assert scored_by(first, out) == "000001"
    assert ehrpipe.promote(out, 2) == "000002"
    assert states(out) == {"1": "replaced", "2": "current"}
    upkeep.clean(Folder.open(out))
    assert ehrpipe.rollback(out) == "000001"
    assert states(out) == {"1": "current", "2": "rolled back"}
    with pytest.raises(UsageError, match="no earlier model"):
        ehrpipe.rollback(out)


@pytest.mark.parametrize(
    ("subjects", "setting", "state", "reason"),
    [
        (1100, GATE, "current", "It is not worse"),
        (30, GATE, "refused", "too few events"),
        (1100, "task.horizons_days=[200]", "refused", "another task"),
        (1100, "splits={seed: 1, held_out: 0.02}", "refused", "too few events"),
        (1100, "scoring.promotion=manual", "waiting", "ehrpipe promote OUT 000002"),
        (30, "scoring.promotion=always", "current", "always"),
    ],
)
def test_the_rule_decides_whether_a_retrained_model_is_used(
    out, tmp_path, subjects, setting, state, reason
):
    data = hospital(tmp_path / "data", subjects)
    run("run", data, out, *LINEAR, GATE, setting, accept_drift=True)
    line = ehrpipe.models(out)[-1]
    assert (line.state, reason in line.reason) == (state, True), line
    assert list(states(out).values()).count("current") == 1


def test_models_are_compared_only_on_subjects_that_neither_learnt_from(first, out):
    before = ehrpipe.open_run(out).labels().filter(split="held_out")
    after = run("run", first / "data", out, *LINEAR, GATE, "splits.seed=1").labels()
    both = after.filter(split="held_out").join(before, "subject_id")
    assert f"on {len(both):,} landmarks that neither" in ehrpipe.models(out)[-1].reason


def test_a_kill_between_the_decision_and_the_record_leaves_the_old_model_current(
    out, tmp_path, monkeypatch
):
    write, killed = records.write_record, tmp_path / "killed"

    def photograph_and_write(folder, record):
        if record.passed:
            shutil.copytree(out, killed)
        write(folder, record)

    monkeypatch.setattr(records, "write_record", photograph_and_write)
    ehrpipe.train(out, settings={"training.seed": 1, "scoring.promotion": "always"})
    assert (states(killed)["1"], states(out)["2"]) == ("current", "current")
    assert list(states(killed).values()).count("current") == 1


def test_without_its_log_a_folder_still_does_not_use_a_model_that_waits(out):
    ehrpipe.train(out, settings={"training.seed": 1, "scoring.promotion": "manual"})
    (out / PROMOTIONS).unlink()
    assert states(out) == {"1": "current", "2": "waiting"}


def test_a_model_of_format_1_can_be_compared_rolled_back_to_and_promoted(tmp_path):
    shutil.unpack_archive(CASES / "format-1.zip", tmp_path)
    data, out = tmp_path / "data", tmp_path / "out"
    before = ehrpipe.predict(data, out)
    (old,) = ehrpipe.models(out)
    new = run("run", data, out, "model.kind=linear", GATE).summary["run"]
    assert f"run {old.run} on" in ehrpipe.models(out)[-1].reason
    ehrpipe.promote(out, new)
    upkeep.clean(Folder.open(out))
    assert ehrpipe.rollback(out) == ehrpipe.promote(out, old.run) == old.run
    assert ehrpipe.predict(data, out).equals(before)
