"""Several tasks in one folder. None disturbs another."""

import json
import shutil

import pytest

import ehrpipe
from ehrpipe.commands import upkeep
from ehrpipe.commands.inspect import trace
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.registry import history
from ehrpipe.store import records
from ehrpipe.store.folder import Folder, task_folder
from tests import deliveries
from tests.deliveries import LINEAR, deliver, hospital, refused, run
from tests.engine import planned

EARLY = ("task.name=early", "task.horizons_days=[120]")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """`one` has the task mortality, and `two` has early as well."""
    folder = tmp_path_factory.mktemp("tasks")
    run("run", hospital(folder / "data", 200), folder / "one", *LINEAR)
    run("run", folder / "data", shutil.copytree(folder / "one", folder / "two"), *LINEAR, *EARLY)
    return folder


@pytest.fixture
def out(both, tmp_path):
    return shutil.copytree(both / "two", tmp_path / "out")


def copies(out, task):
    return {path.name: path.read_bytes() for path in (out / "tasks" / task).iterdir()}


def current(out, task):
    return int(history.latest_passed(Folder.open(out), "train", task=task).id)


def train_again(out, task, number, *settings):
    settings = (f"model.max_length={100 + number}", "scoring.promotion=always", *settings)
    return ehrpipe.train(out, task=task, settings=settings)


def test_a_second_task_leaves_the_first_its_model_its_report_and_its_predictions(both):
    out = both / "two"
    assert (current(out, "mortality"), current(out, "early")) == (1, 2)
    assert copies(out, "mortality") == copies(both / "one", "mortality")
    assert copies(out, "early").keys() == {"report.html", "summary.json", "predictions.parquet"}
    assert all((out / name).read_bytes() == copy for name, copy in copies(out, "early").items())
    assert (
        ehrpipe.open_run(out, task="mortality")
        .predictions()
        .equals(ehrpipe.open_run(both / "one").predictions())
    )
    assert "risk_120d" in ehrpipe.open_run(out).predictions().columns
    assert upkeep.verify(Folder.open(out))[1] == []
    stages = ehrpipe.open_run(out).summary["stages"]
    assert {stages[name] for name in ("read", "ingest", "check-rows", "gate")} == {"cached"}


def test_without_a_name_nothing_chooses_between_two_current_models(both, out):
    assert current(both / "one", None) == 1
    for act in (lambda: ehrpipe.predict(both / "data", out), lambda: ehrpipe.rollback(out)):
        with pytest.raises(UsageError, match=r"early, mortality\. Choose one with --task"):
            act()


def test_a_task_is_named_by_its_name_or_by_its_file(out, tmp_path):
    (tmp_path / "early.yaml").write_text("outcome: death")
    (tmp_path / "other.yaml").write_text("{name: mortality, outcome: death}")
    assert [current(out, str(tmp_path / name)) for name in ("early.yaml", "other.yaml")] == [2, 1]
    with pytest.raises(UsageError, match=r'Its tasks: early, mortality\. Did you mean "early"'):
        ehrpipe.open_run(out, task="erly")
    with pytest.raises(UsageError, match='run 000001 is for the task "mortality"'):
        ehrpipe.promote(out, 1, task="early")


def test_a_setting_names_a_task_by_its_folder(out):
    assert history.model_at(out / "tasks/mortality")[1].id == "000001"
    assert history.stored_vocabulary(out / "tasks/early").digest
    with pytest.raises(UsageError, match=r"Give one of .*tasks/early, .*tasks/mortality"):
        history.model_at(out)
    with pytest.raises(UsageError, match="choose the task with --task"):
        ehrpipe.open_run(out / "tasks/early")


@pytest.mark.slow
def test_every_command_serves_the_task_that_is_named(both, out, tmp_path):
    data, zipped, judged = both / "data", tmp_path / "model.zip", tmp_path / "judged"
    alone = ehrpipe.predict(data, both / "one")
    assert ehrpipe.predict(data, out, task="mortality").equals(alone)
    ehrpipe.export_model(out, zipped, task="mortality")
    assert ehrpipe.predict(data, zipped, task="mortality").equals(alone)
    with pytest.raises(UsageError, match='is for the task "mortality", and not for "early"'):
        ehrpipe.predict(data, zipped, task="early")
    for task in ("mortality", "early"):
        ehrpipe.evaluate(data, out, judged, task=task)
    assert ehrpipe.open_run(judged, task="mortality").summary["model"]["run"] == "000001"
    assert json.loads(copies(judged, "early")["summary.json"])["model"]["run"] == "000002"

    def printed(*arguments):
        return deliveries.ehrpipe(*arguments, "--task", "mortality").stdout

    assert "Labels: mortality" in printed("inspect", out, "--subject", "s1")
    assert "(run 000001)" in printed("export-meds", out, "--to", tmp_path / "meds")
    assert "000001" in (listed := printed("models", out)) and "000002" not in listed


def test_each_task_is_trained_rolled_back_and_cleaned_on_its_own(out):
    assert train_again(out, "mortality", 1).summary["task"]["name"] == "mortality"
    train_again(out, "mortality", 2)
    assert ehrpipe.rollback(out, task="mortality") == "000003"
    first = copies(out, "mortality")
    for number in (1, 2, 3):
        train_again(out, "early", number, "output.keep_runs=1")
    assert [int(run) for run in records.run_ids(Folder.open(out))] == [1, 2, 3, 4, 6, 7]
    assert ehrpipe.rollback(out, task="early") == "000006"
    states = {int(line.run): line.state for line in ehrpipe.models(out, task="mortality")}
    assert states == {1: "replaced", 3: "current", 4: "rolled back"}
    upkeep.clean(Folder.open(out))
    assert (current(out, "mortality"), current(out, "early")) == (3, 6)
    assert (copies(out, "mortality"), upkeep.verify(Folder.open(out))[1]) == (first, [])
    assert ehrpipe.open_run(out, task="mortality").summary == json.loads(first["summary.json"])


def test_a_drift_that_one_task_accepts_does_not_move_the_baseline_of_another(out, tmp_path):
    fewer = hospital(tmp_path / "fewer", 60)
    run("validate", fewer, out, *LINEAR, *EARLY, accept_drift=True)
    assert "rows" in refused(fewer, out, *LINEAR, command="validate")
    assert ehrpipe.open_run(out, task="early").summary["status"] == "passed"
    with pytest.warns(UserWarning, match="This data is from run 000001"):
        assert len(ehrpipe.open_run(out, task="mortality").predictions()) == 200


def test_a_damaged_record_of_one_task_does_not_stop_another(out):
    (out / "runs/000002.json").write_text("")
    assert current(out, "mortality") == 1
    assert ehrpipe.open_run(out, task="mortality").summary["run"] == "000001"
    assert next(trace(out, "s1", "mortality"))[1]["run"].item() == "000001"
    with pytest.raises(DamagedOutputError, match='current model of "early"'):
        current(out, "early")
    with pytest.raises(DamagedOutputError, match="000002"):
        ehrpipe.open_run(out, task="early")


def test_a_name_that_nobody_chose_does_not_take_the_place_of_another_task(both, out, tmp_path):
    in_stay, file = "task.landmarks={after_visit_start: [24h]}", tmp_path / "early.yaml"
    assert 'Both would be "mortality"' in refused(both / "data", out, in_stay, error=UsageError)
    file.write_text("outcome: next_visit")
    assert 'Both would be "early"' in refused(both / "data", out, error=UsageError, task=file)
    assert records.run_ids(Folder.open(out)) == ["000001", "000002"]
    named = run("validate", both / "data", out, in_stay, "task.name=mortality", accept_drift=True)
    assert named.summary["status"] == "passed"


def test_a_task_file_with_other_outcomes_does_not_choose_its_namesake(out, tmp_path):
    (file := tmp_path / "early.yaml").write_text("outcome: next_visit")
    for run_id in (None, 2):
        with pytest.raises(UsageError, match='no outcome in common with the task "early"'):
            ehrpipe.load_model(out, run_id, task=file)


def test_a_name_that_the_user_wrote_outlasts_a_change_of_the_outcome(both, tmp_path):
    (file := tmp_path / "re.yaml").write_text("{name: readm, outcome: death}")
    for task, name in ((file, "readm"), ("mortality", "custom")):
        plan = planned(both / "data", "task.outcome={event: next_visit}", task=str(task))
        assert plan.config.task.name == name


@pytest.mark.slow
def test_two_unnamed_tasks_do_not_replace_each_other_but_one_can_be_edited(both, tmp_path, caplog):
    data, out = both / "data", tmp_path / "out"
    run("run", data, out, *LINEAR, "task.outcome=death")
    message = refused(data, out, *LINEAR, "task.outcome=next_visit", error=UsageError)
    assert "--set task.name=NAME" in message
    assert records.run_ids(Folder.open(out)) == ["000001"]
    run("run", data, out, *LINEAR, "task.outcome=death", "task.horizons_days=[120]")
    assert 'The task "custom" was defined otherwise in run 000001' in caplog.text
    assert (current(out, None), ehrpipe.rollback(out)) == (2, "000001")


def test_no_name_leaves_the_folder_of_tasks_or_shares_a_folder_with_another():
    names = ["a b", "a/b", "a\\b", "a-b", "..", "../a", ".", "", "a.", "x" * 300, "x" * 301, "é"]
    names += [task_folder(name).removeprefix("tasks/") for name in names[1:3]]
    folders = [task_folder(name).removeprefix("tasks/") for name in names]
    assert len(set(folders)) == len(names)
    assert not any({"/", "\\", "."} & set(name) or len(name) > 60 for name in folders)
    assert task_folder("AKI 48h.v2") == "tasks/AKI 48h.v2"


def test_names_that_differ_only_in_case_are_refused(both, out):
    message = refused(both / "data", out, "task.name=Early", error=UsageError)
    assert 'has the task "early"' in message


def test_a_users_own_folder_of_tasks_is_left_alone(tmp_path):
    data, own = deliver(tmp_path / "data"), tmp_path / "out/tasks"
    (own / "mine").mkdir(parents=True)
    (own / "mine/report.html").write_text("mine")
    assert "is not as ehrpipe wrote it" in refused(
        data, own.parent, "task.name=mine", error=UsageError
    )
    run("validate", data, own.parent)
    assert (own / "mine/report.html").read_text() == "mine"
    assert (own / "mortality/report.html").exists()
