"""Objects that arrive during a read, and cohorts that need more partitions."""

from dataclasses import replace

import pytest
from fsspec.implementations.local import LocalFileSystem

from ehrpipe.errors import DataError
from ehrpipe.sources.buckets import enough_partitions
from ehrpipe.sources.databases.snapshot import Snapshot
from ehrpipe.sources.files.object_stores import Store, list_objects, local
from tests.deliveries import deliver
from tests.engine import planned


def read_while_adding(tmp_path, name):
    bucket = tmp_path / "bucket"
    (bucket / "labs").mkdir(parents=True)
    (bucket / "labs" / "1.csv").write_text("id\na\n")
    (part,) = list_objects(Store("file://bucket", LocalFileSystem(), str(bucket)))
    with Snapshot(tmp_path) as snapshot:
        copy = local(part, snapshot)
        (bucket / name).write_text("id\nb\n")
    return copy


@pytest.mark.parametrize("name", ["labs/2.csv", "labs/000002_0", "deaths.parquet"])
def test_a_part_that_reaches_a_store_during_the_read_stops_it(tmp_path, name):
    with pytest.raises(DataError, match="the object was added"):
        read_while_adding(tmp_path, name)


@pytest.mark.parametrize("name", ["labs/_SUCCESS", "labs/.2.csv", "upload.log"])
def test_a_marker_or_a_log_does_not(tmp_path, name):
    assert read_while_adding(tmp_path, name).header().names == ("id",)


def test_a_million_listed_landmarks_are_spread_over_partitions(tmp_path):
    data = deliver(tmp_path, cohort="id,at\na,2020-01-03")
    tables = planned(data, "task.landmarks={file: cohort, time: at}").binding.tables

    def partitions(name):
        (file,) = tables[name].files
        return enough_partitions([replace(file, header=replace(file.header, rows=10**6))])

    assert (partitions("events"), partitions("landmarks")) == (1, 8)
