"""One subject's rows are those that the whole delivery gives that subject, from every source."""

import logging
from dataclasses import replace

import polars as pl
import pytest

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.errors import UsageError
from ehrpipe.graphs.memory import Chain
from ehrpipe.sources.databases import sql as databases
from ehrpipe.sources.databases.extraction import with_extracts
from ehrpipe.sources.files import parquet
from ehrpipe.sources.one_subject import names_one_subject
from ehrpipe.sources.reading import read_in_memory
from tests.deliveries import MAPPING
from tests.sources.connected import execute, sql

ODD = "é'; --%_\\:x"
LINKED = "    labs: {file: labs, code: code, subject_from_visit: true}\n  follow_up_ends"
STAY = ("2020-01-01", "2020-01-05")
DELIVERY = {
    "subjects": pl.DataFrame({"id": ["11", "110", ODD], "birth": "1950-06-15", "death": ""}),
    "visits": pl.DataFrame(
        [
            *(("11.0", "1", *STAY), ("110", "2", *STAY), (ODD, "3", *STAY)),
            *(("11", "4", "2021-01-01", "2021-01-05"), ("110", "4", "2021-01-01", "2021-01-05")),
        ],
        ["id", "visit", "start", "end"],
        orient="row",
    ),
    "events": pl.DataFrame(
        [
            *(("11", "1", "PLAIN", None), ("\t11\u3000", "1", "PADDED", None)),
            *(("11.00", "1.0", "FLOAT", None), ("011", "1", "OF_NOBODY", None)),
            *(("110", "2", "OTHER", None), (ODD, "3", "ODD", None)),
            *(("11", "2", "IN_OTHERS_VISIT", "2020-01-03"), ("11", "9", "BY_TIME", "2020-01-03")),
        ],
        ["id", "visit", "code", "time"],
        orient="row",
    ),
    "labs": pl.DataFrame({"visit": [1, 2, 3, 4], "code": ["LAB", "OTHER", "ODD_LAB", "OF_TWO"]}),
}
DATABASES = ["sqlite", "duckdb", "postgresql", "postgresql+psycopg"]


@pytest.fixture
def plan_in(request, tmp_path):
    """Puts the tables into a source of this kind, and plans to read them."""

    def stored(kind, tables):
        if kind in ("polars", "pandas"):
            return {n: rows.to_pandas() if kind == "pandas" else rows for n, rows in tables.items()}
        folder = tmp_path / "data"
        folder.mkdir()
        for name, rows in tables.items():
            if kind == "csv":
                rows.write_csv(folder / f"{name}.csv")
            else:
                rows.write_parquet(folder / f"{name}.parquet", row_group_size=2)
            if kind == "duckdb":
                execute(
                    tmp_path / "a.duckdb", f"CREATE TABLE {name} AS FROM '{folder}/{name}.parquet'"
                )
            elif kind == "sqlite":
                rows.write_database(name, f"sqlite:///{tmp_path}/a.sqlite")
            elif kind.startswith("postgresql"):
                rows.write_database(name, request.getfixturevalue("url"), engine="adbc")
        if kind.startswith("postgresql"):
            return request.getfixturevalue("url").replace("postgresql", kind, 1)
        return tmp_path / f"a.{kind}" if kind in DATABASES else folder

    def plan(kind, *overrides, tables=DELIVERY):
        (config := tmp_path / "own.yaml").write_text(MAPPING.replace("  follow_up_ends", LINKED))
        return make_plan(Request(stored(kind, tables), config=config, overrides=overrides))

    return plan


def codes(plan, folder, subject=None):
    """Of the events that are kept, by subject."""
    ingested = Chain(replace(plan, binding=with_extracts(plan.binding, folder, subject))).ingested
    frames = ingested.frames
    owners = frames["visits"]["subject_id"].gather(frames["events"]["visit_index"])
    found = {one: set() for one in frames["visits"]["subject_id"]}
    for owner, code in zip(owners, frames["events"]["code"], strict=True):
        found[owner].add(code)
    return found


@pytest.mark.parametrize("kind", ["csv", "parquet", "polars", "pandas", *DATABASES])
def test_a_subject_has_the_events_that_the_batch_gives_it(plan_in, tmp_path, kind, caplog):
    caplog.set_level(logging.DEBUG, "ehrpipe")
    plan = plan_in(kind)
    batch = codes(plan, None)
    assert batch["11"] == {"PLAIN", "PADDED", "FLOAT", "BY_TIME", "LAB"}
    for given, subject in {"11": "11", " 110.0": "110", ODD: ODD}.items():
        assert codes(plan, tmp_path, given) == {subject: batch[subject]}
    for unknown in ("011", "1", "%", "", "private' OR '1'='1", "private\0", "private\udcff"):
        with pytest.raises(UsageError, match="no row with that ID") as caught:
            codes(plan, tmp_path, unknown)
        assert "private" not in str(caught.value) + caplog.text


@pytest.mark.parametrize("kind", ["csv", *DATABASES])
def test_the_result_of_a_query_is_filtered_too(plan_in, kind):
    select = "SELECT id, visit, code || ' :id1 %' AS code FROM events WHERE code LIKE 'P%'"
    plan = plan_in(kind, f'source.events.events.query="{select}"')
    assert codes(plan, None, "11") == {"11": {"PLAIN :id1 %", "PADDED :id1 %", "LAB"}}


def crowd(kind):
    ids = pl.int_range(1, 200, eager=True).cast(kind)
    visits = pl.DataFrame({"id": ids, "visit": ids, "start": STAY[0], "end": STAY[1]})
    return {
        "subjects": pl.DataFrame({"id": ids, "birth": "1950-06-15", "death": ""}),
        "visits": visits,
        "events": visits.select("id", "visit", code=pl.lit("X")),
        "labs": visits.select("visit", code=pl.lit("LAB")),
    }


@pytest.mark.parametrize("ids", [pl.Int64, pl.Float64, pl.String])
@pytest.mark.parametrize("kind", DATABASES)
def test_a_database_sends_only_the_subjects_rows(plan_in, monkeypatch, kind, ids):
    def counted(*arguments):
        batches = list(batches_of(*arguments))
        sent.append(sum(map(len, batches)))
        return batches

    sent, batches_of = [], databases.batches_of
    monkeypatch.setattr(databases, "batches_of", counted)
    assert codes(plan_in(kind, tables=crowd(ids)), None, "177") == {"177": {"X", "LAB"}}
    assert set(sent) == {1}


@pytest.mark.parametrize("kind", ["uuid", "numeric(38, 10)", "char(40)"])
@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg"])
def test_postgresqls_own_types_of_id_match(plan_in, url, scheme, kind):
    subject = "00934dbb-5139-57fe-aca5-e26de86605c4" if kind == "uuid" else "177"
    one = {name: rows[:1].with_columns(id=pl.lit(subject)) for name, rows in crowd(int).items()}
    plan = plan_in(scheme, tables=one)
    for table in ("subjects", "visits", "events"):
        sql(url, f"ALTER TABLE {table} ALTER id TYPE {kind} USING id::{kind}")
    assert codes(plan, None, subject) == {subject: {"X", "LAB"}}
    with pytest.raises(UsageError, match="no row with that ID"):
        codes(plan, None, "other")


@pytest.mark.parametrize("kind", ["parquet", "polars", "pandas"])
def test_other_columns_are_read_only_around_the_subjects_rows(plan_in, monkeypatch, kind):
    def counted(name, batches, *others):
        batches = list(batches)
        read.extend(len(batch) for batch in batches if "code" in batch.column_names)
        return typed_cells(name, batches, *others)

    read, typed_cells = [], parquet.typed_cells
    monkeypatch.setattr(parquet, "typed_cells", counted)
    monkeypatch.setattr("ehrpipe.sources.databases.snapshot.typed_cells", counted)
    binding = with_extracts(plan_in(kind, tables=crowd(int)).binding, None, "177")
    assert 0 < sum(read) <= 4
    assert read_in_memory(binding.tables["events"], None).frames["rows"]["line"].to_list() == [177]
    assert with_extracts(binding, None, "177") == binding


@pytest.mark.parametrize(("ids", "is_one"), [(["11", "11.0", ""], True), (["11", "12"], False)])
def test_frames_of_one_subject_are_recognised(plan_in, ids, is_one):
    subjects = pl.DataFrame({"id": ids, "birth": "1950-06-15", "death": ""})
    plan = plan_in("polars", tables=DELIVERY | {"subjects": subjects})
    assert names_one_subject(plan.binding.tables["subjects"]) is is_one


def test_one_subjects_cells_do_not_outvote_the_models_dialect(plan_in):
    midnights = {
        "id": "11",
        "visit": "1",
        "code": ["250.0", "1.0"] * 15,
        "time": "2020-01-02 00:00",
    }
    plan = plan_in("polars", tables=DELIVERY | {"events": pl.DataFrame(midnights)})
    stored = {"time|": {"midnight": "time"}, "code": {"whole_numbers": "as_written"}}
    events = replace(with_extracts(plan.binding, None, "11").tables["events"], dialects=stored)
    rows = read_in_memory(events, None).frames["rows"]
    assert set(rows.select("code", "time_is_date").rows()) == {("250.0", False), ("1.0", False)}


def trained_on(plan, dialects):
    tables = plan.binding.tables
    return replace(
        plan.binding, tables=tables | {"events": replace(tables["events"], dialects=dialects)}
    )


@pytest.mark.parametrize(
    ("kind", "column", "own", "others", "stored"),
    [
        ("sqlite", "time", "01/02/2020", "01/13/2020", {"time": {"day_order": "day_first"}}),
        ("csv", "time", "01/02/2020", "01/13/2020", {}),
        ("polars", "time", "2020-01-02 00:00", "2020-01-03 00:00", {"time|": {"midnight": "time"}}),
        ("parquet", "value", "1.250", "80,5", {"value": {"decimal": "point"}}),
        ("polars", "code", "250.0", "401.9", {"code": {"whole_numbers": "floats"}}),
    ],
)
def test_a_cell_that_can_be_read_in_two_ways_is_read_as_in_the_batch(
    plan_in, kind, column, own, others, stored
):
    events = {"id": ["11"] + ["110"] * 30, "visit": "1", "code": "X", column: [own] + [others] * 30}
    binding = trained_on(plan_in(kind, tables=DELIVERY | {"events": pl.DataFrame(events)}), stored)
    batch, alone = (
        read_in_memory(with_extracts(binding, None, subject).tables["events"], None).frames["rows"]
        for subject in (None, "11")
    )
    assert alone.equals(batch.head(1))


@pytest.mark.parametrize(("other", "sex"), [("M", "F"), ("T", "M"), ("F", None)])
def test_a_lone_f_in_a_column_called_female_means_what_it_does_in_the_batch(plan_in, other, sex):
    people = {"id": ["11", "110"], "birth": "1950-01-01", "death": None, "female": ["F", other]}
    tables = DELIVERY | {"subjects": pl.DataFrame(people, schema_overrides={"death": pl.String})}
    binding = plan_in("polars", "source.subjects.sex=female", tables=tables).binding

    def alone():
        return read_in_memory(with_extracts(binding, None, "11").tables["subjects"], None)

    if sex:
        assert alone().frames["rows"]["sex"].to_list() == [sex]
    else:
        with pytest.raises(UsageError, match="false or female"):
            alone()


@pytest.mark.parametrize(("own", "reads_others"), [("13/02/2020", False), ("01/02/2020", True)])
def test_other_subjects_are_read_only_if_the_own_cells_leave_doubt(plan_in, own, reads_others):
    events = pl.DataFrame({"id": ["11", "110"], "code": "X", "time": [own, "14/02/2020"]})
    plan = plan_in("polars", tables=DELIVERY | {"events": events})
    binding = with_extracts(trained_on(plan, {"time": {"day_order": "day_first"}}), None, "11")
    assert binding.tables["events"].is_settled is reads_others
