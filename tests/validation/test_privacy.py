import traceback

import polars as pl
import pytest

from ehrpipe.cli.terminal import show
from ehrpipe.cohort import steps
from ehrpipe.errors import EhrpipeError
from tests.deliveries import MAPPING, deliver, ehrpipe, validate

MARKER = "ZQ7MARK"
EXPECTATIONS = """
  expectations:
    - {table: subjects, type: expect_column_values_to_be_null, kwargs: {column: birth}}
    - {table: events, type: expect_column_max_to_be_between, kwargs: {column: value, max_value: 1}}
    - {table: events, type: expect_column_distinct_values_to_be_in_set,
       kwargs: {column: value, value_set: [1]}}
"""


@pytest.fixture
def marked(tmp_path):
    return deliver(
        tmp_path / "data",
        MAPPING + EXPECTATIONS,
        subjects=f"id,birth,death\n{MARKER},1931-07-19,\nb,1950-01-01,{MARKER}\n{MARKER}x",
        visits=f"id,visit,start,end,kind\n{MARKER},{MARKER},2020-01-01,2020-01-05,{MARKER}",
        events=f"id,visit,code,value\n{MARKER},{MARKER},X,{MARKER}\n{MARKER},{MARKER},Y,918273",
    )


@pytest.mark.slow
def test_no_cell_reaches_the_terminal_a_report_or_a_result(marked, tmp_path):
    out = tmp_path / "out"
    done = ehrpipe("validate", marked, "--out", out, "--no-prefect", "--data-docs")
    assert done.returncode == 3
    public = [p for p in out.rglob("*") if p.suffix in (".json", ".html", ".csv")]
    assert {"gx", "data-docs", "runs"} <= {path.parent.name for path in public}
    for text in (done.stdout, done.stderr, *(path.read_text() for path in public)):
        assert not any(value in text for value in (MARKER, "918273", "1931-07-19"))


def test_a_librarys_error_loses_its_message_at_the_stage_boundary(marked, tmp_path, monkeypatch):
    monkeypatch.delenv("EHRPIPE_DEBUG", raising=False)
    monkeypatch.setattr(steps, "token_rows", lambda visits, *_: visits["subject_id"].cast(pl.Int8))
    with pytest.raises(
        EhrpipeError, match=r"tokens/000: InvalidOperationError at .*steps\.py"
    ) as caught:
        validate(marked, tmp_path / "out")
    assert caught.value.__context__ is None
    assert MARKER not in "".join(traceback.format_exception(caught.value))


def test_a_file_without_a_header_is_not_quoted(tmp_path):
    data = deliver(tmp_path / "data", subjects=f"id{MARKER},1950-01-01,\n")
    with pytest.raises(EhrpipeError, match="has no header line") as caught:
        validate(data, tmp_path / "out")
    assert MARKER not in str(caught.value)


def test_rejects_give_file_line_and_reason_and_no_formula(tmp_path):
    data = deliver(tmp_path / "data", **{"=cmd": "id,visit,code\na,v1,X\n\na,v1,X\na,v1,"})
    validate(data, tmp_path / "out", "source.events.events.file==cmd")
    assert pl.read_parquet(tmp_path / "out" / "rejects.parquet").rows() == [
        ("events", "=cmd.csv", 4, "duplicate"),
        ("events", "=cmd.csv", 5, "missing_code"),
    ]
    assert pl.read_csv(tmp_path / "out" / "faulty_rows.csv").rows() == [
        ("events", "'=cmd.csv", 5, "missing_code")
    ]


def test_the_terminal_shows_control_characters_as_text(capsys):
    show("a\x1b[2J[red]b")
    assert capsys.readouterr().out == "a\\x1b[2J[red]b\n"
