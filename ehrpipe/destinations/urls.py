"""Scores for a URL. A reader there sees the old scores or the new, and never a part."""

from urllib.parse import quote

import polars as pl

from ehrpipe.destinations import s3_objects
from ehrpipe.sources.files.object_stores import is_store


def check_destination(url: str, timeout_minutes: float) -> None:
    """Refuses what `write_to` would refuse, as far as that shows without changing anything."""
    if is_store(url):
        s3_objects.check_object(url)
    else:
        from ehrpipe.destinations import sql_tables  # SQLAlchemy is slow to import

        sql_tables.check_table(url, timeout_minutes)


def write_to(url: str, rows: pl.DataFrame, model: str, timeout_minutes: float) -> None:
    """It replaces only a table or an object that it made. It is safe to repeat."""
    if is_store(url):
        s3_objects.write_object(url, rows, model)
    else:
        from ehrpipe.destinations import sql_tables

        sql_tables.write_table(url, rows, timeout_minutes)


def for_task(url: str, task: str) -> str:
    """`{task}` becomes the task's name, which cannot add a parameter to the URL."""
    return url.replace("{task}", quote(task, safe=""))
