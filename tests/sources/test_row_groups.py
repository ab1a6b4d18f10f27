import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe.sources.buckets import part_name, partition_of, read_bucket, write_buckets
from tests.deliveries import deliver
from tests.engine import planned


@pytest.mark.parametrize("in_order", [True, False])
def test_every_row_comes_back_from_its_subjects_partition_in_file_order(tmp_path, in_order):
    random = np.random.default_rng(0)
    rows = pl.DataFrame(
        {
            "subject_id": random.choice(["a", "b", "c", "007", None], 500).tolist(),
            "visit_id": random.choice(["1", "2", None], 500).tolist(),
            "reason": pl.Series(random.choice([None, None, 3], 500).tolist(), dtype=pl.UInt8),
            "code": random.choice(["X", "a code too long to be held inline", None], 500).tolist(),
        }
    )
    rows = rows.sort("subject_id", "visit_id") if in_order else rows
    rows = rows.with_row_index("line").with_columns(file=pl.col("line") // 300)
    write_buckets([rows.clear(), rows[:123], rows[123:]], 16, tmp_path)
    owner = pl.Series([partition_of(subject or "", 16) for subject in rows["subject_id"]])
    for index in range(16):
        found = read_bucket(tmp_path / part_name(index)).rows().cast({"code": pl.String})
        assert_frame_equal(found, rows.filter(owner == index), check_column_order=False)


def test_partitions_follow_the_mapped_cells_and_not_the_width_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("ehrpipe.sources.buckets._CELLS_PER_PARTITION", 1000)

    def partitions(rows, note):
        events = "id,visit,time,code,note\n" + f"a,1,,X,{note}\n" * rows
        return planned(deliver(tmp_path / f"{rows}-{len(note)}", events=events)).partitions

    assert partitions(700, "n") == partitions(700, "n" * 200) == partitions(1400, "n") / 2 > 1


def test_codes_come_back_from_batches_that_know_other_codes_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr("ehrpipe.sources.buckets._ROWS_PER_WRITE", 1)
    batches = [[None, None], ["B", "A"], [None], ["C", None, "A"]]
    blocks = [
        pl.DataFrame({"subject_id": "a", "code": pl.Series(codes, dtype=pl.String)})
        .with_row_index("line")
        .with_columns(file=pl.lit(number, pl.UInt32))
        for number, codes in enumerate(batches)
    ]
    for count in (1, len(blocks)):
        write_buckets(blocks[:count], 1, tmp_path)
        found = read_bucket(tmp_path / part_name(0)).rows()["code"]
        assert found.to_list() == [code for codes in batches[:count] for code in codes]
