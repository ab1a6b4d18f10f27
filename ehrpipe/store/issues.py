"""The files in which issued scores are kept: one for each issue, which is one delivery of scores.

An issue lies in `ehrpipe-issued/TASK/DAY/ID.parquet`, with its description in the file's footer.
It needs no Polars.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store.documents import parse_document, replacing, versioned
from ehrpipe.store.entries import read_sealed, sealed, unsealed
from ehrpipe.store.folder import ISSUED, WAIT_SECONDS, Folder, task_folder

# Every landmark, each subject's latest, a worklist, or one subject on request.
Kind = Literal["scores", "latest", "worklist", "subject"]

_ID_TIME = "%Y%m%dT%H%M%S.%f"
_FOOTER = b"ehrpipe_issue"


@dataclass(frozen=True)
class Issue:
    id: str  # the time of issue in UTC, the kind, and a few random digits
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
        return time_of(self.id)


def new_id(kind: Kind) -> str:
    return f"{datetime.now(UTC):{_ID_TIME}}-{kind}-{secrets.token_hex(2)}"


def time_of(issue_id: str) -> datetime:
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

    def note_path(self, model: str) -> Path:
        """What the monitor must know of a model that has issued scores."""
        return self.root / f"model-{model}.json"

    def notes(self) -> list[Path]:
        return sorted(self.root.glob(self.note_path("*").name))

    def ids(self, *, newest_first: bool = False) -> Iterator[str]:
        for day in sorted(self.root.glob("[0-9]" * 8), reverse=newest_first):
            paths = day.glob(f"{day.name}T{'[0-9]' * 6}.{'[0-9]' * 6}-*.parquet")
            yield from sorted((path.stem for path in paths), reverse=newest_first)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For a moment only. Scoring does not wait for a training that holds the whole folder."""
        from filelock import FileLock, Timeout

        path = self.out.subfolder(ISSUED, self.name) / ".lock"
        try:
            with FileLock(path, WAIT_SECONDS, mode=self.out.file_mode):
                yield
        except Timeout:
            raise UsageError(
                f"{path} has been held for an hour. End the scoring or `forget` that hangs."
            ) from None

    def read(self, issue_id: str, columns: list[str] | None = None) -> tuple[Issue, pa.Table]:
        """The rows are the file's own."""
        path = self.path(issue_id)
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                about = unsealed(parse_document(file.metadata.metadata[_FOOTER], path), path)
                return Issue(**about), file.read(columns, use_threads=False)
        except PermissionError:
            raise
        except (OSError, KeyError, TypeError, ValueError, pa.ArrowException, DamagedOutputError):
            raise DamagedOutputError(
                f"{path}: is missing or damaged. Restore it from a backup, or "
                "delete it and the later files that `ehrpipe verify` then lists."
            ) from None

    def describe(self, issue_id: str) -> Issue:
        return self.read(issue_id, [])[0]

    def each(self, columns: list[str] | None = None) -> Iterator[tuple[Issue, pa.Table]]:
        """Oldest first. It needs no lock, and passes over those that expire meanwhile."""
        for issue_id in self.ids():
            try:
                yield self.read(issue_id, columns)
            except DamagedOutputError:
                if self.path(issue_id).exists():
                    raise

    def chain(self, issue: Issue) -> list[str]:
        """The files that make up an issue, oldest first."""
        return [*self.chain(self.describe(issue.base)), issue.id] if issue.base else [issue.id]

    def verify(self) -> tuple[int, list[Path]]:
        """How many files there are, and which are damaged or rest on one that is."""
        paths, whole = [*self.notes(), *map(self.path, self.ids())], set[str | None]({None})
        for path in paths:
            with suppress(DamagedOutputError):
                if path.suffix == ".json":
                    read_sealed(path)
                elif self.read(path.stem)[0].base not in whole:
                    continue
                whole.add(path.stem)
        # One that is gone has just expired.
        return len(paths), [path for path in paths if path.stem not in whole and path.exists()]

    def write(self, issue: Issue, rows: pa.Table) -> None:
        """Under the lock."""
        self.out.subfolder(ISSUED, self.name, issue.id[:8])
        footer = versioned(sealed(asdict(issue)))
        table = rows.replace_schema_metadata({_FOOTER: footer})
        with replacing(self.path(issue.id), self.out.file_mode) as aside:
            pq.write_table(
                table,
                aside,
                compression="zstd",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )
