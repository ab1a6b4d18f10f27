"""The Pandera models, on the frames of a real run with one fault put in."""

import re
from datetime import datetime

import polars as pl
import pytest
from ehrpipe.schemas import contracts
from ehrpipe.schemas.frames import MODELS
from pandera.config import config_context

from ehrpipe.errors import EhrpipeError
from ehrpipe.validation import row_checks
from ehrpipe.validation.row_checks import contract_measures
from tests.deliveries import CASES, copy_tables, run

LENIENT = ("validation.thresholds.outcome_found.fail=1",)


@pytest.fixture(scope="module")
def validated(tmp_path_factory):
    """The output folder, and each name and frame that was validated on the way."""
    out, seen, violations = tmp_path_factory.mktemp("out"), [], contracts.violations
    with pytest.MonkeyPatch.context() as patch:
        for module in (contracts, row_checks):
            patch.setattr(
                module, "violations", lambda n, f: seen.append((n, f)) or violations(n, f)
            )
        data = copy_tables(CASES / "clinic", out / "data")
        (data / "times.csv").write_text("MRN,time\n007,2022-01-01\n")
        for landmarks in ("{file: times, time: time}", "{after_visit_start: [1h]}"):
            run("prepare", data, out / "out", f"task.landmarks={landmarks}", *LENIENT)
    return out / "out", seen


@pytest.fixture
def exchanged(validated):
    """The output folder, and the last frame of each name."""
    return validated[0], dict(validated[1])


def test_every_stored_frame_is_validated_and_every_model_is_used(exchanged):
    out, frames = exchanged
    tables = (".arrow", ".arrows", ".parquet")
    stored = {path.stem for path in out.glob("store/*/*/*") if path.suffix in tables}
    # A part holds row_keys and row_cells, rejects is set_aside, and -codes files hold an Enum.
    # The files of futures are named for their partitions.
    stored = {name for name in stored if not name.endswith("-codes")}
    stored -= {"part-000", "rejects", "000"}
    assert stored <= set(frames) == set(MODELS) - {"predictions"}


def test_every_column_is_declared(validated):
    for name, frame in validated[1]:
        declared = MODELS[name].to_schema().columns
        assert [c for c in frame.columns if not any(re.fullmatch(d, c) for d in declared)] == []


@pytest.mark.parametrize("risk", [float("nan"), None, -0.1, 1.1])
def test_a_risk_that_is_no_probability_is_refused(risk):
    rows = pl.DataFrame(
        {"subject_id": "a", "prediction_time": datetime(2020, 1, 1), "risk_7d": [0.5, risk]}
    )
    contracts.validated("predictions", rows.head(1))
    with pytest.raises(EhrpipeError, match="risk_7d" if risk else "no_risk_is_missing"):
        contracts.validated("predictions", rows)


def test_a_risk_is_null_only_at_a_horizon_that_its_outcome_lacks():
    keys = {"subject_id": "a", "prediction_time": datetime(2020, 1, 1), "outcome": [*"xxy"]}
    rows = pl.DataFrame(keys | {"risk_6h": [0.1, 0.2, None], "risk_1d": [0.3, 0.4, 0.5]})
    contracts.validated("predictions", rows)
    with pytest.raises(EhrpipeError, match="no_risk_is_missing"):
        contracts.validated("predictions", rows.with_columns(outcome=pl.Series([*"xyy"])))


def cell(column, row, value):
    return lambda rows: rows.with_columns(rows[column].clone().scatter(row, value))


@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        ("subjects", cell("sex", 0, "SECRET"), "sex isin"),
        ("subjects", lambda rows: rows.with_columns(subject_id=pl.lit("SECRET")), "subject_id"),
        ("visits", cell("start", 0, datetime(2099, 1, 1)), "start_before_end"),
        ("visits", cell("end", 0, datetime(2099, 1, 1)), "ordered_by_end"),
        ("events", lambda rows: rows.reverse(), "ordered_by_visit"),
        ("events", lambda rows: rows.cast({"code": pl.String}), "code dtype"),
        ("events", lambda rows: rows.with_columns(pl.col("code").shift()), "code not_nullable"),
        ("tokens", lambda rows: rows.drop("known_at"), "known_at is missing"),
        ("tokens", lambda rows: rows.cast({"age": pl.Float32}), "age dtype"),
        ("tokens", lambda rows: rows.filter(pl.col("visit_index") != 1), "no_visit_skipped"),
        ("tokens", cell("code_id", 0, None), "code_id not_nullable"),
        ("tokens", lambda rows: rows.with_columns(mean=pl.lit(1, pl.Float32)), "summaries"),
        ("labels", cell("duration_days", 0, float("nan")), "duration_days"),
        ("labels", lambda rows: rows.with_columns(event_1=pl.lit(3, pl.Int8)), "event_1"),
        ("labels", lambda rows: rows.drop("event"), "event"),
        ("row_cells", lambda rows: rows.with_columns(time=pl.lit("SECRET")), "time dtype"),
    ],
)
def test_a_broken_frame_is_refused_by_column_and_rule(exchanged, name, change, why):
    contracts.validated(name, exchanged[1][name])  # so that its layout is known to be sound
    frame = change(exchanged[1][name])
    # A program, or its environment, may have switched Pandera off.
    with config_context(validation_enabled=False):
        (measure,) = contract_measures({name: frame})
    assert measure.failed
    assert why in measure.detail
    with pytest.raises(EhrpipeError, match=why) as error:
        contracts.validated(name, frame)
    assert "SECRET" not in str(error.value)


def test_an_empty_frame_is_held_against_its_model_too(exchanged):
    sound = exchanged[1]["tokens"].clear()
    cases = [("tokens", sound), ("tokens", sound.cast({"age": pl.Float32})), ("events", sound)]
    assert [contract_measures({name: rows})[0].failed for name, rows in cases] == [0, 1, 1]


def test_a_frame_with_no_model_is_refused():
    assert contract_measures({"new": pl.DataFrame()})[0].failed
