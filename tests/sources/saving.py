"""Tables as the bytes of a file."""

import io
import zipfile

import polars as pl
import pyarrow.parquet as pq


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(rows, **options):
    buffer = io.BytesIO()
    if isinstance(rows, pl.DataFrame):
        rows.write_parquet(buffer)
    else:
        pq.write_table(rows, buffer, **options)
    return buffer.getvalue()
