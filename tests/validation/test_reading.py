import pytest

from tests.deliveries import MAPPING, deliver, raised, validate


@pytest.mark.slow
def test_what_the_reader_assumed_or_left_out_is_reported(tmp_path):
    mapping = MAPPING.replace('time: "time?"', "time: [at_time, at_date], where: {code: {not: x}}")
    events = "id,code,at_time,at_date\na,Süd,1970-01-01 09:00,2020-01-02\na,X,,\n"
    data = deliver(
        tmp_path / "data",
        mapping,
        subjects="id,birth,death,sex\na,1950-06-15,,0",
        events=events.encode("cp1252"),
        events_2="id,code\na,Y",
        invoices="id,sum\na,1",
    )
    different_codes = "validation.thresholds.filter_near_misses.fail=1"
    summary = validate(data, tmp_path / "out", different_codes).summary
    expected = {
        "unread_parts:events": 1,
        "assumed_encoding:events": 1,
        "contradicted_times:events": 1,
        "filter_near_misses:events": 1,
        "unclear_sex:subjects": 1,
    }
    assert expected.items() <= raised(summary).items()
    assert summary["unread_files"] == ["events_2.csv", "invoices.csv"]
    assert "invoices.csv" in (tmp_path / "out" / "report.html").read_text()
