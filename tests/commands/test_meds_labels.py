"""Which landmarks become MEDS labels must not depend on their outcome."""

from datetime import date, datetime

import polars as pl
import pytest

from ehrpipe.commands.export_meds import uncensored

MARCH, DECEMBER = datetime(2021, 3, 5), datetime(2021, 12, 20)
EARLY = [(1, MARCH, 5, 1), (3, MARCH, 30, 0)]


@pytest.mark.parametrize(
    ("fates", "stated_end", "until_discharge", "true_and_all"),
    [
        # Subjects, landmark, days and event. The horizon is 30 days.
        ([*EARLY, (1, DECEMBER, 5, 1), (3, DECEMBER, 11, 0)], date.max, False, (1, 4)),
        ([*EARLY, (1, DECEMBER, 5, 2), (3, DECEMBER, 11, 0)], date.max, False, (1, 4)),
        ([*EARLY, (1, DECEMBER, 5, 1)], date(2021, 12, 31), False, (1, 4)),
        ([*EARLY, (1, DECEMBER, 5, 1)], date(2022, 1, 19), False, (2, 5)),
        ([*EARLY, (1, MARCH, 5, 1), (3, MARCH, 11, 0)], date.max, False, (1, 4)),  # half are lost
        ([*EARLY, (1, datetime(2081, 1, 1), 0, 0)], date.max, False, (1, 4)),
        ([(1, DECEMBER, 5, 1), (3, DECEMBER, 9, 2)], date(2021, 12, 31), True, (1, 4)),
    ],
)
def test_the_share_of_true_labels_is_the_risk(fates, stated_end, until_discharge, true_and_all):
    rows = [fate for count, *fate in fates for _ in range(count)]
    schema = {"prediction_time": pl.Datetime, "duration_days": pl.Float64, "event": pl.Int8}
    landmarks = pl.DataFrame(rows, schema, orient="row").with_row_index("subject_id")
    labels = uncensored(landmarks, 30, stated_end, until_discharge=until_discharge)
    assert (labels["boolean_value"].sum(), len(labels)) == true_and_all
    assert uncensored(landmarks.clear(), 30, stated_end, until_discharge=until_discharge).is_empty()
