import json
import shutil

import polars as pl
import pytest

from ehrpipe import open_run
from ehrpipe.commands.export_meds import export_meds
from ehrpipe.errors import UsageError
from tests.deliveries import CASES, deliver, validate

pytestmark = pytest.mark.slow

TABLES = {
    "subjects": "id,birth,death\n1,1950-01-01,2020-01-20\n2,1950-01-01,",
    "visits": "id,visit,start,end\n1,a,2020-01-01 08:00,2020-01-05 12:00\n2,b,2020-01-18 08:00,",
    "events": """
        id,visit,code,time,value
        1,a,BILL,,
        1,a,OLD,2019-01-01,
        2,b,LAB,2020-01-18 09:00,>50
        2,b,OLD,2019-01-01,""",
}


@pytest.fixture(scope="module")
def outs(tmp_path_factory):
    """A run with one outcome, and one with two outcomes at hour 24."""
    root = tmp_path_factory.mktemp("runs")
    data = deliver(root / "data", **TABLES)
    validate(data, root / "one")
    study = ("task.outcomes={death: death, back: next_visit}", "task.horizons_days=30")
    validate(data, root / "two", *study, "task.landmarks={after_visit_start: 24h}")
    return root


def files(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*")}


def test_excluded_inputs_are_not_exported(tmp_path):
    validate(deliver(tmp_path / "data", **TABLES), tmp_path / "out", "inputs.exclude=OLD")
    export_meds(tmp_path / "out", tmp_path / "meds")
    codes = set(pl.read_parquet(tmp_path / "meds" / "data")["code"])
    assert "BILL" in codes and "OLD" not in codes


def test_each_horizon_has_a_folder_of_labels(outs, tmp_path):
    export_meds(outs / "one", tmp_path)
    assert set(files(tmp_path / "labels")) == {f"{n}d/0.parquet" for n in (30, 90, 365)}


def test_an_export_follows_the_landmarks_and_outcomes(outs, tmp_path):
    export_meds(outs / "two", tmp_path)
    assert set(files(tmp_path / "labels")) == {"death/30d/0.parquet", "back/30d/0.parquet"}
    labels = pl.read_parquet(tmp_path / "labels/death/30d")
    assert labels["boolean_value"].to_list() == [True, False]
    events = pl.read_parquet(tmp_path / "data/**/*.parquet").join(labels, "subject_id")
    known = events.filter(
        pl.col("time") <= pl.col("prediction_time"), pl.col("code") != "MEDS_BIRTH"
    )
    assert known.filter(code="LAB")["text_value"].to_list() == [">50.0"]
    assert set(known["code"]) == {"LAB", "OLD"}


def test_a_backdated_row_is_exported_at_the_start_of_its_stay(outs, tmp_path):
    export_meds(outs / "one", tmp_path)
    times = pl.read_parquet(tmp_path / "data/**/*.parquet").filter(code="OLD")["time"]
    assert sorted(map(str, times)) == ["2020-01-01 08:00:00", "2020-01-18 08:00:00"]


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_second_export_replaces_its_own_files_and_no_others(outs, tmp_path, is_format_1):
    to = tmp_path / "meds"
    export_meds(outs / "one", to)
    if is_format_1:
        (to / "metadata/ehrpipe_files.json").unlink()
        for days in json.loads((to / "metadata/task.json").read_text())["horizons_days"]:
            (to / f"labels/{days}d/0.parquet").rename(to / f"labels/{days}d.parquet")
    own = {"labels/my_task/0.parquet": b"a", "labels/7d.parquet": b"b", "notes.txt": b"c"}
    for name, content in own.items():
        (to / name).parent.mkdir(exist_ok=True)
        (to / name).write_bytes(content)
    export_meds(outs / "two", to)
    export_meds(outs / "two", tmp_path / "fresh")
    assert files(to) == files(tmp_path / "fresh") | own


@pytest.mark.parametrize("name", ["labels/30d/0.parquet", "labels/death/30d/0.parquet"])
def test_a_file_of_the_users_in_an_exports_place_is_refused_and_kept(outs, tmp_path, name):
    export_meds(outs / "one", tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
    (tmp_path / name).write_bytes(b"mine")
    before = files(tmp_path)
    with pytest.raises(UsageError, match=name):
        export_meds(outs / "two", tmp_path)
    assert files(tmp_path) == before


def test_a_folder_of_format_1_is_exported(tmp_path):
    shutil.unpack_archive(CASES / "format-1.zip", tmp_path)
    out = next(path.parent for path in tmp_path.rglob("store"))
    facts, labels = export_meds(out, tmp_path / "meds"), open_run(out).labels()
    days, censored = next(iter(facts["censored_left_out"].items()))
    assert len(pl.read_parquet(tmp_path / f"meds/labels/{days}d")) == len(labels) - censored > 0
    assert labels["outcome"].n_unique() == 1
