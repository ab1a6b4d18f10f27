"""The files in which issued scores are kept: one for each issue, which is one delivery of scores.

An issue lies in `ehrpipe-issued/TASK/DAY/ID.parquet`, with its description in the file's footer.
Most of a night's scores are those of the night before, so a file may hold only the rows that
differ from an earlier issue, its `base`.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Literal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.documents import parse_document, replacing, versioned
from ehrpipe.store.entries import sealed, unsealed
from ehrpipe.store.folder import ISSUED, Folder, task_folder

# Every landmark, each subject's latest, a worklist, or one subject on request.
Kind = Literal["scores", "latest", "worklist", "subject"]

KEY = ("subject_id", "prediction_time", "outcome")
GONE = "ehrpipe_gone"  # marks a row of the base that this issue lacks

_ID_TIME = "%Y%m%dT%H%M%S.%f"
_FOOTER = b"ehrpipe_issue"
_LONGEST_CHAIN = 60  # bounds the time to read an issue, and what one damaged file costs
_FEWEST_TO_SHARE = 200  # rows; fewer take less room than a file's own structure
_BASES_TRIED = 200


@dataclass(frozen=True)
class Issue:
    id: str  # starts with the time of issue, in UTC
    task: str
    kind: Kind
    model: str
    as_of: str | None  # on the data's own clock
    data_digest: str | None
    rows: int  # that were delivered
    to: str | None
    by: str
    base: str | None = None

    @property
    def issued(self) -> datetime:
        return _time_of(self.id)


def new_id() -> str:
    return f"{datetime.now(UTC):{_ID_TIME}}-{secrets.token_hex(2)}"


def _time_of(issue_id: str) -> datetime:
    return datetime.strptime(issue_id.partition("-")[0], _ID_TIME).replace(tzinfo=UTC)


@dataclass(frozen=True)
class Issues:
    """Those of one task."""

    out: Folder
    name: str  # of its folder

    @classmethod
    def of_task(cls, out: Folder, task: str) -> "Issues":
        return cls(out, Path(task_folder(task)).name)

    @classmethod
    def of_all_tasks(cls, out: Folder) -> list["Issues"]:
        return [cls(out, path.name) for path in sorted(out.root.glob(f"{ISSUED}/*/"))]

    @property
    def root(self) -> Path:
        return self.out.root / ISSUED / self.name

    def path(self, issue_id: str) -> Path:
        return self.root / issue_id[:8] / f"{issue_id}.parquet"

    def ids(self, *, newest_first: bool = False) -> Iterator[str]:
        for day in sorted(self.root.glob("[0-9]" * 8), reverse=newest_first):
            paths = day.glob(f"{day.name}T{'[0-9]' * 6}.{'[0-9]' * 6}-????.parquet")
            yield from sorted((path.stem for path in paths), reverse=newest_first)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For a moment only. Scoring does not wait for a training that holds the whole folder."""
        from filelock import FileLock

        with FileLock(self.out.subfolder(ISSUED, self.name) / ".lock", mode=self.out.file_mode):
            yield

    @contextmanager
    def _opened(self, issue_id: str) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self.path(issue_id), page_checksum_verification=True) as file:
                yield file
        except PermissionError:
            raise
        except (OSError, KeyError, TypeError, ValueError, pa.ArrowException, DamagedOutputError):
            raise DamagedOutputError(
                f"{self.path(issue_id)}: is missing or damaged. Restore it from a backup, or "
                "delete it and the later files that `ehrpipe verify` then lists."
            ) from None

    def describe(self, issue_id: str) -> Issue:
        with self._opened(issue_id) as file:
            text, path = file.metadata.metadata[_FOOTER], self.path(issue_id)
            return Issue(**unsealed(parse_document(text, path), path))

    def stored(self, issue_id: str) -> pl.DataFrame:
        """The file's own rows: those that are new or changed, and those marked as gone."""
        with self._opened(issue_id) as file:
            return pl.DataFrame(file.read())

    def chain(self, issue: Issue) -> list[str]:
        """The files that make up an issue, oldest first."""
        return [*self.chain(self.describe(issue.base)), issue.id] if issue.base else [issue.id]

    def rows(self, issue: Issue) -> pl.DataFrame:
        return merged([self.stored(issue_id) for issue_id in self.chain(issue)])

    def verify(self) -> tuple[int, list[Path]]:
        """How many issues there are, and which are damaged or rest on one that is."""
        ids, whole = list(self.ids()), set[str | None]({None})
        for issue_id in ids:
            with suppress(DamagedOutputError):
                self.stored(issue_id)
                if self.describe(issue_id).base in whole:
                    whole.add(issue_id)
        return len(ids), [self.path(issue_id) for issue_id in ids if issue_id not in whole]

    def write(self, issue: Issue, stored: pl.DataFrame) -> None:
        """Under the lock."""
        self.out.subfolder(ISSUED, self.name, issue.id[:8])
        footer = versioned(sealed(asdict(issue)))
        table = stored.to_arrow().replace_schema_metadata({_FOOTER: footer})
        with replacing(self.path(issue.id), self.out.file_mode) as aside:
            pq.write_table(
                table,
                aside,
                compression="zstd",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )

    def add(self, issue: Issue, rows: pl.DataFrame) -> None:
        """Under the lock. A damaged earlier issue is no base, and stops no scoring."""
        rows = rows.with_columns(pl.lit(False).alias(GONE))
        with suppress(DamagedOutputError):
            if len(rows) >= _FEWEST_TO_SHARE and (base := self._last_like(issue)):
                changes = _changes(self.rows(base).with_columns(pl.lit(False).alias(GONE)), rows)
                if changes is not None and len(changes) < len(rows):
                    issue, rows = replace(issue, base=base.id), changes
        self.write(issue, rows)

    def _last_like(self, issue: Issue) -> Issue | None:
        for other in map(self.describe, islice(self.ids(newest_first=True), _BASES_TRIED)):
            if (other.kind, other.model) == (issue.kind, issue.model):
                return other if len(self.chain(other)) < _LONGEST_CHAIN else None
        return None

    def remove_older(self, days: float) -> None:
        """Under the lock. An issue that stays is first made whole, if its base is to go."""
        limit = datetime.now(UTC) - timedelta(days=days)
        if _time_of(next(self.ids(), new_id())) >= limit:
            return
        ids = list(self.ids())
        old = [issue_id for issue_id in ids if _time_of(issue_id) < limit]
        for issue_id in ids[len(old) :]:
            with suppress(DamagedOutputError):  # `verify` reports it
                issue = self.describe(issue_id)
                if issue.base and _time_of(issue.base) < limit:
                    whole = self.rows(issue).with_columns(pl.lit(False).alias(GONE))
                    self.write(replace(issue, base=None), whole)
        for path in map(self.path, reversed(old)):  # so that a kill leaves none without its base
            path.unlink()
            with suppress(OSError):  # the day has others
                path.parent.rmdir()


def merged(files: list[pl.DataFrame]) -> pl.DataFrame:
    """The rows of an issue, from the stored rows of its chain."""
    rows = pl.concat(files)
    if len(files) > 1:
        rows = rows.unique(KEY, keep="last", maintain_order=True)
    return rows.filter(~pl.col(GONE)).drop(GONE)


def _changes(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame | None:
    """None where changes cannot describe the new rows."""
    if old.schema != new.schema or any(len(rows) > rows.n_unique(KEY) for rows in (old, new)):
        return None
    changed = new.join(old, new.columns, "anti", nulls_equal=True, maintain_order="left")
    gone = old.join(new, KEY, "anti", maintain_order="left").select(*KEY, pl.lit(True).alias(GONE))
    return pl.concat([changed, gone], how="diagonal")
