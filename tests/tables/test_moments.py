from datetime import datetime, time

import polars as pl
from hypothesis import example, given
from hypothesis import strategies as st

from ehrpipe.tables.moments import EVENT


@given(st.datetimes())
@example(datetime.min)
@example(datetime.max)
@example(datetime(1969, 12, 31, 23, 59, 59, 999_999))
@example(datetime(1970, 1, 1))
def test_a_date_spans_its_calendar_day_also_before_1970(instant):
    rows = pl.DataFrame({"time": [instant, None], "time_is_date": True})
    day = instant.date()
    assert rows.select(day=EVENT.day, first=EVENT.earliest, last=EVENT.latest).rows() == [
        (day, datetime.combine(day, time.min), datetime.combine(day, time.max)),
        (None, None, None),
    ]
