"""One cohort gives one result, however it is laid out, ordered or partitioned."""

import json

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

from ehrpipe.commands.export_meds import export_meds
from ehrpipe.errors import UsageError
from tests.deliveries import copy_tables, edit_table, outcomes, raised, refused, validate
from tests.layouts import LAYOUTS, write_layout

pytestmark = pytest.mark.slow

A_YEAR = "source.follow_up_ends={days_after_landmark: 365}"


@pytest.fixture(scope="module")
def original(simulated, tmp_path_factory):
    return validate(simulated, tmp_path_factory.mktemp("original"))


def visits(result):
    return (
        result.tokens().group_by("subject_id", "visit_id", "age", maintain_order=True).len().rows()
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_visits_and_labels(simulated, original, tmp_path, layout):
    write_layout(simulated, layout, tmp_path / "data")
    result = validate(tmp_path / "data", tmp_path / "out", *[A_YEAR] * ("omop" not in layout))
    assert layout.startswith(result.summary["preset"])
    assert visits(result) == visits(original)
    found, expected = outcomes(result), outcomes(original)
    assert [(s, day, event) for s, day, _, event in found] == [
        (s, day, e) for s, day, _, e in expected
    ]
    # A layout that knows only the day of a death or a discharge counts calendar days.
    assert [row[2] for row in found] == pytest.approx([row[2] for row in expected], abs=0.999)


def test_omop_without_deaths_refuses_mortality(simulated, tmp_path):
    write_layout(simulated, "omop-5.4", tmp_path / "data")
    next(
        path for path in (tmp_path / "data").iterdir() if path.name.lower().startswith("death")
    ).unlink()
    assert "No death is recorded" in refused(tmp_path / "data", tmp_path / "out")


def test_omop_without_observation_periods_follows_everyone_to_the_end_of_the_data(
    simulated, tmp_path
):
    write_layout(simulated, "omop-5.4", tmp_path / "data")
    next(p for p in (tmp_path / "data").iterdir() if "period" in p.name.lower()).unlink()
    summary = validate(tmp_path / "data", tmp_path / "out").summary
    assert "table_present:follow_up" in raised(summary)
    assert "ends with the data" in summary["follow_up"]


def test_measurements_become_binned_tokens_and_telling_observations_never_do(simulated, tmp_path):
    write_layout(simulated, "synthea", tmp_path / "synthea")
    stays = pl.read_csv(tmp_path / "synthea" / "encounters.csv", infer_schema=False)
    stays = stays.filter(pl.col("CODE") != "308646001")
    base = stays.select(
        "PATIENT", DATE="START", ENCOUNTER="Id", VALUE=pl.int_range(pl.len()), UNITS=pl.lit("kg")
    )
    codes = ["29463-7", "69453-9", "QALY", "DALY", "QOLS"]
    pl.concat(base.with_columns(CODE=pl.lit(c)) for c in codes).write_csv(
        tmp_path / "synthea" / "observations.csv"
    )
    write_layout(simulated, "omop-5.4", tmp_path / "omop")
    base.select(
        person_id="PATIENT",
        measurement_concept_id=0,
        measurement_source_concept_id=pl.lit("29463-7"),
        measurement_date=pl.col("DATE").str.head(10),
        value_as_number="VALUE",
    ).write_csv(tmp_path / "omop" / "MEASUREMENT.csv", separator="\t")
    for name in ("synthea", "omop"):
        tokens = validate(tmp_path / name, tmp_path / f"{name}-out").tokens()["code"]
        assert set(tokens.filter(tokens.str.starts_with("LAB"))) == {
            f"LAB//29463-7//Q{n}" for n in range(1, 6)
        }


def test_shuffled_rows_and_other_partitions_change_nothing(simulated, tmp_path):
    data = copy_tables(simulated, tmp_path / "data")
    # Values that repeat at one instant, so that only the tie rules can decide.
    labs = edit_table(data, "prescriptions", lambda rows: rows).select(
        "subject_id",
        "hadm_id",
        itemid=pl.int_range(pl.len()) % 2,
        charttime="starttime",
        valuenum=pl.int_range(pl.len()) % 7,
    )
    pl.concat([labs, labs.with_columns(pl.col("valuenum") + 3)]).write_csv(
        data / "hosp" / "labevents.csv.gz", compression="gzip"
    )
    before = validate(data, tmp_path / "a")
    for path in (data / "hosp").glob("*.gz"):
        edit_table(
            data,
            path.name.split(".")[0],
            lambda rows: rows.sample(fraction=1, shuffle=True, seed=0),
        )
    after = validate(data, tmp_path / "b", "execution.partitions=5")
    assert after.tokens().equals(before.tokens())
    assert after.labels().equals(before.labels())
    assert after.summary["ledger"] == before.summary["ledger"]


def test_the_meds_package_accepts_an_export(clinic, tmp_path):
    validate(clinic, tmp_path / "out")
    to = tmp_path / "meds"
    facts = export_meds(tmp_path / "out", to)
    shards = [pq.read_table(path) for path in to.glob("data/**/*.parquet")]
    for table in shards:
        meds.DataSchema.validate(table)
    meds.CodeMetadataSchema.validate(pq.read_table(to / meds.code_metadata_filepath))
    meds.SubjectSplitSchema.validate(pq.read_table(to / meds.subject_splits_filepath))
    meds.DatasetMetadataSchema.validate(
        json.loads((to / meds.dataset_metadata_filepath).read_text())
    )
    labels = pq.read_table(to / "labels" / "365d" / "0.parquet")
    meds.LabelSchema.validate(labels)
    assert sorted(labels["boolean_value"].to_pylist()) == [False, False, True]
    assert facts["censored_left_out"] == {"30": 1, "90": 1, "365": 3}
    events = pl.concat(map(pl.DataFrame, shards))
    assert events["subject_id"].n_unique() == 4  # 007 and 7 stay apart
    assert events["code"].str.starts_with("DX//").sum() == 10


def test_an_export_reads_back_and_replaces_only_an_export(original, tmp_path):
    root = original._out.root
    for _ in range(2):
        export_meds(root, tmp_path / "meds")
    again = validate(tmp_path / "meds", tmp_path / "out", A_YEAR, "splits.seed=9")
    assert again.summary["deaths"] == original.summary["deaths"]
    splits = [dict(r.labels().select("subject_id", "split").rows()) for r in (original, again)]
    assert splits[0].items() <= splits[1].items()
    with pytest.raises(UsageError, match="did not export"):
        export_meds(root, tmp_path / "out")
