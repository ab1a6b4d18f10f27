import shutil
import sqlite3
from contextlib import closing, nullcontext
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ehrpipe
from ehrpipe.commands import night, predict, retrying
from ehrpipe.commands.night import NightRequest
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.request import Worklist, last_instant
from ehrpipe.errors import ConnectionLostError, DataError, UsageError
from ehrpipe.registry.issued import list_issued
from ehrpipe.sources.databases import extraction
from ehrpipe.store.folder import Folder
from tests.flows import wards

pytestmark = pytest.mark.slow

DAY = date(2020, 12, 1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    wards.train_both(wards.tables(), folder / "out", folder / "config.yaml")
    return folder / "out"


@pytest.fixture
def site(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "DELAYS_SECONDS", [0, 0])
    out = Path(shutil.copytree(trained, tmp_path / "out"))

    def run(data=None, day=DAY, as_of=True, **options):
        asked = Worklist(last_instant(day) if as_of else None, top=5, reasons=1)
        request = NightRequest(data or wards.tables(), out, **options)
        return night.night(request, asked, day, lambda _: nullcontext(Runner()))

    return SimpleNamespace(out=out, night=run)


def test_every_task_gets_what_predict_gives_from_rows_that_are_read_once(site, monkeypatch):
    fetched, extract = [], extraction.extract
    monkeypatch.setattr(
        extraction, "extract", lambda part, *rest: fetched.append(part.name) or extract(part, *rest)
    )
    database = site.out.parent / "ehr.db"
    for name, rows in wards.tables().items():
        rows.write_database(name, f"sqlite:///{database}")
    done = site.night(database)
    assert sorted(fetched) == ["events", "subjects", "visits"] and not done.failures
    for stage in ("read", "ingest", "check-rows"):
        each = [summary.stages[stage] for summary in (*done.lists.values(), *done.scores.values())]
        assert each == ["ran", "cached", "cached", "cached"]
    assert list_issued(site.out)["kind"].to_list() == ["worklist"] * 2 + ["scores"] * 2
    assert list(site.out.rglob(".*.work")) == []

    asked = {"data": database, "model": site.out, "task": "readmission"}
    alone = ehrpipe.predict(**asked).filter(pl.col("prediction_time") <= last_instant(DAY))
    assert_frame_equal(pl.read_parquet(site.out / "scores_readmission.parquet"), alone)
    listed = ehrpipe.predict(**asked, worklist=True, as_of=DAY, top=5)
    found = pl.read_csv(site.out / "worklists" / "readmission" / f"{DAY}.csv")
    assert found["subject_id"].to_list() == listed["subject_id"].to_list() and len(found) == 5


@pytest.mark.parametrize(
    ("to", "first", "second"),
    [
        (Path("/a/risks.csv"), "/a/risks.csv", "/a/risks_readmission.csv"),
        (Path("/a/{task}/r.csv"), "/a/mortality/r.csv", "/a/readmission/r.csv"),
        (
            "sqlite:///a?table=r&b=c",
            "sqlite:///a?table=r&b=c",
            "sqlite:///a?table=r_readmission&b=c",
        ),
        ("s3://a/r.csv?profile=p", "s3://a/r.csv?profile=p", "s3://a/r_readmission.csv?profile=p"),
    ],
)
def test_the_first_task_keeps_the_plain_name_and_others_add_theirs(trained, to, first, second):
    request = NightRequest({}, trained, to=to)
    places = (night.places(request, task, "mortality") for task in wards.TASKS)
    scores, folders = zip(*places, strict=True)
    assert list(map(str, scores)) == [first, second]
    assert folders == (trained / "worklists", trained / "worklists" / "readmission")


def test_a_task_that_fails_is_named_and_costs_the_other_nothing(site):
    entry = night.history.latest_passed(Folder.open(site.out), "train", task="mortality")
    shutil.rmtree(site.out / "store" / entry.outputs["freeze"])
    done = site.night()
    assert str(done.failures.as_error()).startswith('The task "mortality" failed.')
    assert list(done.failures) == ["mortality"]
    assert (site.out / "worklists" / "readmission" / f"{DAY}.csv").is_file()
    assert (site.out / "scores_readmission.parquet").is_file()


def test_a_stopped_feed_holds_back_the_scores_and_old_data_only_the_list(site):
    tables = wards.tables()
    stopped = tables | {"events": tables["events"].filter(pl.col("time") < date(2020, 10, 1))}
    error = site.night(stopped, task="mortality").failures.as_error()
    assert isinstance(error, DataError) and "feed_running:events" in str(error)
    assert not (site.out / "scores.parquet").exists()

    done = site.night(day=date(2021, 6, 1), as_of=False, task="mortality")
    assert "worklist_current" in str(done.failures.as_error())
    assert done.scores["mortality"].scored == len(pl.read_parquet(site.out / "scores.parquet"))


def test_a_named_run_pins_its_own_task_alone(trained):
    each = night.for_each_task(NightRequest({}, trained, overrides=("scoring.model=2",)))
    named = {task: night.early_settings(request)[1] for task, request in each.items()}
    assert named == {"mortality": None, "readmission": "2"}


def test_scores_are_kept_before_they_leave_and_a_lost_write_is_repeated(site, monkeypatch):
    kept, write_to = [], predict.write_to

    def lost_once(*arguments):
        kept.append(list_issued(site.out)["kind"].to_list())
        if len(kept) == 1:
            raise ConnectionLostError("lost")
        write_to(*arguments)

    monkeypatch.setattr(predict, "write_to", lost_once)
    database = site.out.parent / "risks.db"
    to = f"sqlite:///{database}?table=risks"
    done = site.night(to=to, task="mortality", latest_only=True)
    assert not done.failures and kept[0] == ["worklist", "latest"]
    with closing(sqlite3.connect(database)) as link:
        query = "SELECT count(*), count(DISTINCT subject_id), max(prediction_time) FROM risks"
        rows, subjects, last = link.execute(query).fetchone()
    assert rows == subjects == done.scores["mortality"].scored and last.startswith(str(DAY))
    assert len(list(site.out.glob("delivered/risks_*.report.html"))) == 1

    for place in (to, site.out / f"worklists/{DAY}.csv"):
        with pytest.raises(UsageError, match="would replace those of all"):
            ehrpipe.predict(wards.tables(), site.out, place, subject="s1", task="mortality")


@pytest.mark.parametrize(("error", "attempts"), [(ConnectionLostError, 3), (DataError, 1)])
def test_only_a_lost_connection_is_retried_and_not_for_ever(monkeypatch, error, attempts):
    monkeypatch.setattr(retrying, "DELAYS_SECONDS", [0, 0])
    made = []

    def work():
        made.append(1)
        raise error("no")

    with pytest.raises(error):
        retrying.retried(work)
    assert len(made) == attempts
