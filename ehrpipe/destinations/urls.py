"""Scores for a URL. A reader there sees the old scores or the new, and never a part."""

from urllib.parse import quote

import polars as pl

from ehrpipe.destinations import buckets
from ehrpipe.sources.files.object_stores import is_store


def check_destination(url: str, timeout_minutes: float) -> None:
    """Refuses what `write_to` would refuse, as far as that shows without changing anything."""
    if is_store(url):
        buckets.check_object(url)
    else:
        from ehrpipe.destinations import databases  # SQLAlchemy is slow to import

        databases.check_table(url, timeout_minutes)


def write_to(url: str, rows: pl.DataFrame, model: str, timeout_minutes: float) -> None:
    """It replaces only a table or an object that it made. It is safe to repeat."""
    if is_store(url):
        buckets.write_object(url, rows, model)
    else:
        from ehrpipe.destinations import databases

        databases.write_table(url, rows, timeout_minutes)


def for_task(url: str, task: str) -> str:
    """`{task}` becomes the task's name, which cannot add a parameter to the URL."""
    return url.replace("{task}", quote(task, safe=""))
