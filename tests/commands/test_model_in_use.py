"""No unattended command puts a worse, rolled-back or older model in use."""

import errno
import json
import shutil

import polars as pl
import pytest

import ehrpipe
from ehrpipe.commands import upkeep
from ehrpipe.errors import DamagedOutputError
from ehrpipe.graphs import serving
from ehrpipe.registry import history
from ehrpipe.registry.promotions import Standings
from ehrpipe.store import records
from ehrpipe.store.folder import MARKER, PROMOTIONS, Folder
from tests.deliveries import CASES, LINEAR, hospital, refused, run

pytestmark = pytest.mark.slow

LEARNS_NOTHING = "vocabulary.min_count=10000"
OTHER_SPELLING = "source.events.events.prefix_length=3"


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """`one` has the model of the first week, and `two` that of the second as well."""
    folder = tmp_path_factory.mktemp("weeks")
    run("run", hospital(folder / "first", 400), folder / "one", *LINEAR)
    two = shutil.copytree(folder / "one", folder / "two")
    run("run", hospital(folder / "second", 420), two, *LINEAR)
    return folder


@pytest.fixture
def one(weeks, tmp_path):
    return shutil.copytree(weeks / "one", tmp_path / "out")


@pytest.fixture
def two(weeks, tmp_path):
    return shutil.copytree(weeks / "two", tmp_path / "out")


def current(out):
    return int(history.latest_passed(Folder.open(out), "train").trained_in)


def reason(out):
    return ehrpipe.models(out)[-1].reason


@pytest.mark.parametrize(
    ("settings", "in_use", "why"),
    [
        ([LEARNS_NOTHING], 1, "It is clearly worse than run 000001 on"),
        ([OTHER_SPELLING], 2, "on the records of its own run"),
        ([OTHER_SPELLING, LEARNS_NOTHING], 1, "It is clearly worse than run 000001 on"),
        ([LEARNS_NOTHING, "task.horizons_days=[200]"], 2, "first model for this task"),
        (["splits={seed: 1, held_out: 0.02}"], 2, "too few events"),
    ],
)
def test_by_default_a_new_model_is_used_unless_it_is_clearly_worse(
    weeks, one, caplog, settings, in_use, why
):
    run("run", weeks / "second", one, *LINEAR, *settings, accept_drift=True)
    assert (current(one), why in reason(one)) == (in_use, True), reason(one)
    assert (f"is not put in use. {reason(one)}" in caplog.text) == (in_use == 1)


def test_models_that_share_no_landmark_are_judged_by_their_own_figures(one, tmp_path):
    later = hospital(tmp_path / "later", 400, year=2021)
    run("run", later, one, *LINEAR, OTHER_SPELLING, LEARNS_NOTHING, accept_drift=True)
    assert (current(one), "each on its own held-out landmarks" in reason(one)) == (1, True)


def test_a_worse_model_is_also_kept_out_without_polars(weeks, one, monkeypatch):
    run("prepare", weeks / "second", one, *LINEAR, LEARNS_NOTHING, accept_drift=True)
    monkeypatch.setattr(serving, "find_spec", lambda _: None)
    ehrpipe.train(one)
    assert (current(one), "landmarks that neither learnt from" in reason(one)) == (1, True)


def test_a_crosswalk_with_other_rows_is_another_mapping(weeks, tmp_path):
    walk, out = tmp_path / "walk.csv", tmp_path / "out"
    for sick, well in ("AB", "BA"):
        pl.DataFrame({"from": ["SICK", "WELL"], "to": [sick, well]}).write_csv(walk)
        crossed = f"source.events.events.crosswalk={walk}"
        run("run", weeks / "first", out, *LINEAR, crossed, accept_drift=True)
    assert "AUC for mortality at 365 days +0.000" in reason(out)


def test_train_does_not_take_the_default_of_format_2_for_a_choice(tmp_path):
    shutil.unpack_archive(CASES / "format-2.zip", tmp_path)
    ehrpipe.train(tmp_path / "out", settings=["model.kind=linear", "evaluation.baselines=false"])
    latest = records.latest(Folder.open(tmp_path / "out"))
    assert latest.config["scoring"]["promotion"] == "unless_worse"
    assert "run 000001" in reason(tmp_path / "out")


@pytest.mark.parametrize("rule", ["always", "unless_worse", "if_not_worse"])
def test_a_rolled_back_model_stays_out_until_it_is_promoted(weeks, two, rule):
    # Another limit gives the same weights another address, as a new release does.
    again = (*LINEAR, f"scoring.promotion={rule}", "validation.max_age=119")
    ehrpipe.rollback(two)
    run("prepare", weeks / "first", two, *LINEAR, "task.horizons_days=[200]")
    ehrpipe.train(two, settings=["scoring.promotion=manual"])
    upkeep.clean(Folder.open(two))
    assert "000002" not in records.run_ids(Folder.open(two))
    run("run", weeks / "second", two, *again)
    assert (current(two), "run 000002, which was rolled back" in reason(two)) == (1, True)
    ehrpipe.promote(two, 5)
    standings = Standings.read(Folder.open(two))
    assert standings.rollback_of(standings.current("mortality")) is None


def damage_the_record(out):
    (out / "runs/000002.json").write_text("")


def delete_the_record(out):
    (out / "runs/000002.json").unlink()


def damage_the_list_too(out):
    damage_the_record(out)
    (out / MARKER).write_text("")


def lose_the_log_too(out):
    damage_the_record(out)
    (out / PROMOTIONS).unlink()


@pytest.mark.parametrize(
    "harm", [damage_the_record, delete_the_record, damage_the_list_too, lose_the_log_too]
)
def test_no_older_model_takes_the_place_of_one_whose_record_is_lost(weeks, two, harm):
    harm(two)
    weights = set(two.glob("store/freeze/*"))
    with pytest.raises(DamagedOutputError, match=r"000002\.json: the record of the current model"):
        upkeep.clean(Folder.open(two))
    run("validate", weeks / "second", two, *LINEAR, "output.keep_runs=1")
    with pytest.raises(DamagedOutputError, match="current model"):
        current(two)
    assert set(two.glob("store/freeze/*")) == weights
    assert ehrpipe.rollback(two) == "000001"
    upkeep.clean(Folder.open(two))
    assert (current(two), upkeep.verify(Folder.open(two))[1]) == (1, [])


def test_training_again_replaces_a_lost_record_under_a_new_id(weeks, two):
    damage_the_record(two)
    assert [line.state for line in ehrpipe.models(two)] == ["replaced", "damaged"]
    run("run", weeks / "second", two, *LINEAR)
    assert (current(two), upkeep.verify(Folder.open(two))[1]) == (3, [])


def test_the_id_of_a_removed_run_is_not_given_again(two):
    ehrpipe.rollback(two)
    damage_the_record(two)
    upkeep.clean(Folder.open(two))
    assert records.run_ids(Folder.open(two)) == ["000001"]
    assert records.next_run_id(Folder.open(two)) == "000003"


def test_a_deleted_list_of_runs_is_made_again(two):
    (two / MARKER).unlink()
    upkeep.clean(Folder.create(two))
    assert current(two) == 2


@pytest.mark.parametrize("change", [lambda _: "", lambda text: text.replace("000002", "000001")])
def test_verify_names_a_damaged_log_and_scoring_refuses_it(two, change):
    (two / PROMOTIONS).write_text(change((two / PROMOTIONS).read_text()))
    (name,) = upkeep.verify(Folder.open(two))[1]
    assert name.startswith(PROMOTIONS)
    with pytest.raises(DamagedOutputError, match=PROMOTIONS):
        current(two)


@pytest.mark.parametrize("pattern", ["store/profile/*/snapshot.json", "runs/000001.json"])
def test_a_damaged_baseline_does_not_turn_the_drift_checks_off(weeks, one, pattern):
    next(one.glob(pattern)).write_text("")
    message = refused(weeks / "second", one, *LINEAR, error=DamagedOutputError)
    assert "drift cannot be measured" in message
    assert run("validate", weeks / "second", one, *LINEAR, accept_drift=True).summary["subjects"]


def test_prepare_with_other_horizons_inherits_no_model(weeks, one):
    assert run("prepare", weeks / "first", one, *LINEAR).summary["model"]["run"] == "000001"
    summary = run("prepare", weeks / "first", one, *LINEAR, "task.horizons_days=[200]").summary
    assert (summary["model"], summary["metrics"], current(one)) == (None, {}, 1)


@pytest.fixture
def repeated(one):
    """Three runs that share all their entries, so that only a record can make room."""
    out = Folder.open(one)
    record = records.latest(out)
    for record.id in ("000002", "000003"):
        records.write_record(out, record)
    return out


def test_clean_makes_room_on_a_full_disk_by_removing_records(repeated, monkeypatch):
    write = records.write_run_ids

    def write_if_there_is_room(out, ids):
        if len(out.record_files()) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(out, ids)

    monkeypatch.setattr(records, "write_run_ids", write_if_there_is_room)
    assert upkeep.clean(repeated).runs == 1
    assert json.loads((repeated.root / MARKER).read_text())["runs"] == ["000001", "000003"]


def test_clean_removes_the_records_that_a_killed_clean_left(repeated):
    records.write_run_ids(repeated, ["000001", "000003"])
    upkeep.clean(repeated)
    assert [path.stem for path in repeated.record_files()] == ["000001", "000003"]


def test_the_lock_clears_no_work_of_a_fit_on_another_pool(tmp_path):
    out = Folder.create(tmp_path)
    with out.fitting():
        aside = out.workspace()
        with out.locked("train"):
            assert aside.exists()
    with out.locked("train"):
        assert not aside.exists()
