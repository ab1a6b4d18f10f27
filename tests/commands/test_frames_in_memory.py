"""Frames are scored in memory, with the risks, warnings and refusals of the stored path."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe import load_model
from ehrpipe.cohort import steps
from ehrpipe.commands import predict
from ehrpipe.errors import DataError, EhrpipeError
from tests.cohort.wards import LANDMARKS, wards
from tests.deliveries import LINEAR, run

pytestmark = pytest.mark.slow


def trained(folder, landmarks):
    data = wards(folder / "data", 120)
    run("run", data, folder / "out", landmarks, "task.horizons_days=90", *LINEAR)
    frames = {path.stem: pl.read_csv(path, infer_schema=False) for path in data.glob("*.csv")}
    return load_model(folder / "out"), frames


@pytest.fixture(scope="module")
def at_visit_ends(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("memory"), "task.landmarks=visit_end")


@pytest.mark.parametrize("has_cohort_table", [False, True])
def test_the_risks_and_warnings_are_those_of_the_stored_path(
    at_visit_ends, tmp_path, monkeypatch, caplog, has_cohort_table
):
    model, frames = trained(tmp_path, LANDMARKS["file"]) if has_cohort_table else at_visit_ends
    stray = pl.DataFrame({"id": ["nobody"], "code": ["K"], "time": ["2020-02-01 08:00:00"]})
    frames = frames | {"events": pl.concat([frames["events"], stray], how="diagonal")}
    caplog.clear()
    stored = model.predict(frames, tmp_path / "scores.parquet")
    warnings = [one.message for one in caplog.records if one.levelname == "WARNING"]
    assert stored["risk_90d"].n_unique() > 1 and warnings

    caplog.clear()
    monkeypatch.delattr(predict, "check_delivery")  # the way into the store
    assert_frame_equal(model.predict(frames), stored, check_exact=True)
    assert [one.message for one in caplog.records if one.levelname == "WARNING"] == warnings


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("events", lambda rows: rows.with_columns(code="NEW//" + pl.col("code")), "training_codes"),
        ("subjects", pl.DataFrame.clear, "table_has_rows"),
    ],
)
def test_a_bad_delivery_is_refused_in_the_same_words(at_visit_ends, tmp_path, table, change, cause):
    model, frames = at_visit_ends
    frames = frames | {table: change(frames[table])}
    with pytest.raises(DataError, match=cause) as in_memory:
        model.predict(frames)
    with pytest.raises(DataError) as stored:
        model.predict(frames, tmp_path / "scores.parquet")
    assert str(stored.value).startswith(str(in_memory.value))


def test_a_librarys_error_quotes_no_cell(at_visit_ends, monkeypatch):
    model, frames = at_visit_ends
    monkeypatch.delenv("EHRPIPE_DEBUG", raising=False)
    monkeypatch.setattr(steps, "token_rows", lambda visits, *_: visits["subject_id"].cast(pl.Int8))
    with pytest.raises(EhrpipeError) as caught:
        model.predict(frames)
    assert '"s0"' not in str(caught.getrepr(style="native"))
