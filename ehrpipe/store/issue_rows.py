"""An issue's rows. Most of a night's scores are those of the night before, so a file may hold only
the rows that differ from an earlier issue, its `base`.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.issues import Issue, Issues, time_of

KEY = ("subject_id", "prediction_time", "outcome")
GONE = "ehrpipe_gone"  # marks a row of the base that this issue lacks

_LONGEST_CHAIN = 60  # bounds the time to read an issue, and what one damaged file costs
_FEWEST_TO_SHARE = 200  # rows; fewer take less room than a file's own structure
_BASES_TRIED = 10


def stored_rows(issues: Issues, issue_id: str) -> pl.DataFrame:
    """The file's own: those that are new or changed, and those marked as gone."""
    return pl.DataFrame(issues.read(issue_id)[1])


def merged(chain: list[pl.DataFrame]) -> pl.DataFrame:
    """The rows of an issue, from the stored rows of its chain. None is marked as gone."""
    rows = pl.concat(chain)
    if len(chain) > 1:
        rows = rows.unique(KEY, keep="last", maintain_order=True)
    return rows.filter(~pl.col(GONE))


def whole_rows(issues: Issues, issue: Issue) -> pl.DataFrame:
    return merged([stored_rows(issues, issue_id) for issue_id in issues.chain(issue)])


def of_subjects(issues: Issues, ids: Collection[str]) -> Iterator[tuple[Issue, list[pl.DataFrame]]]:
    """The issues that have had these subjects, each with their stored rows along its chain."""
    wanted = pa.array(list(ids), pa.large_string())
    chains: dict[str | None, list[pl.DataFrame]] = {None: []}
    for issue, table in issues.each(["subject_id"]):
        if issue.base not in chains:
            issues.chain(issue)  # names the file that is missing
        chain = chains.get(issue.base, [])
        if chain or pc.any(pc.is_in(table["subject_id"].cast(wanted.type), wanted)).as_py():
            chain = [*chain, stored_rows(issues, issue.id).filter(pl.col("subject_id").is_in(ids))]
            yield issue, chain
        chains[issue.id] = chain


def _may_share(issue_id: str) -> bool:
    """One subject's issue stands alone. Its name tells, so a year of them opens no file."""
    return "-subject-" not in issue_id


def _last_like(issues: Issues, issue: Issue) -> Issue | None:
    """A base has the earlier ID, even if a clock was put back."""
    earlier = (one for one in issues.ids(newest_first=True) if one < issue.id)
    of_its_kind = (one for one in earlier if f"-{issue.kind}-" in one)
    for other in map(issues.describe, islice(of_its_kind, _BASES_TRIED)):
        if other.model == issue.model:
            return other if len(issues.chain(other)) < _LONGEST_CHAIN else None
    return None


def _changes(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame | None:
    """None where changes cannot describe the new rows, or would save nothing."""
    if old.schema != new.schema or any(len(rows) > rows.n_unique(KEY) for rows in (old, new)):
        return None
    changed = new.join(old, new.columns, "anti", nulls_equal=True, maintain_order="left")
    gone = old.join(new, KEY, "anti", maintain_order="left").select(*KEY, pl.lit(True).alias(GONE))
    changes = pl.concat([changed, gone], how="diagonal")
    return changes if len(changes) < len(new) else None


def add_issue(issues: Issues, issue: Issue, rows: pl.DataFrame) -> None:
    """Under the lock. A damaged earlier issue is no base, and stops no scoring."""
    rows = rows.with_columns(pl.lit(False).alias(GONE))
    with suppress(DamagedOutputError):
        is_worth = _may_share(issue.id) and len(rows) >= _FEWEST_TO_SHARE
        base = _last_like(issues, issue) if is_worth else None
        if base and (changes := _changes(whole_rows(issues, base), rows)) is not None:
            issue, rows = replace(issue, base=base.id), changes
    issues.write(issue, rows.to_arrow())


def remove_older(issues: Issues, days: float) -> None:
    """Under the lock. An issue that stays is first made whole, if its base is to go."""
    limit = datetime.now(UTC) - timedelta(days=days)
    old = list(takewhile(lambda issue_id: time_of(issue_id) < limit, issues.ids()))
    later = islice(issues.ids(), len(old), None) if any(map(_may_share, old)) else ()
    for issue_id in filter(_may_share, later):
        with suppress(DamagedOutputError):  # `verify` reports it
            issue = issues.describe(issue_id)
            if issue.base and time_of(issue.base) < limit:
                issues.write(replace(issue, base=None), whole_rows(issues, issue).to_arrow())
    for path in map(issues.path, reversed(old)):  # so that a kill leaves none without its base
        path.unlink()
        with suppress(OSError):  # the day has others
            path.parent.rmdir()
