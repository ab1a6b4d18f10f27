"""Writes a cohort with a known hazard in MIMIC-IV's layout."""

import gzip
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
from isal import igzip

from ehrpipe.errors import UsageError
from ehrpipe.simulation.mimic_tables import TABLES, draw_chunks
from ehrpipe.simulation.scenarios import SCENARIOS, ScenarioName
from ehrpipe.store.entries import file_digest

TRUTH = "truth.parquet"
# The digests of what a simulation wrote. Only files listed there are ever replaced.
RECEIPT = ".simulated.json"


def simulate(
    folder: Path, subjects: int, *, seed: int = 0, scenario: ScenarioName = "signal"
) -> dict[str, int]:
    """Write `hosp/*.csv.gz`, and the true risk at every landmark; return the rows per table."""
    if subjects < 1:
        raise UsageError(f"Cannot simulate {subjects} subjects. Ask for at least 1.")
    if seed < 0:
        raise UsageError(f"The seed is {seed}. Give a whole number of 0 or more.")
    if scenario not in SCENARIOS:
        raise UsageError(f'There is no scenario "{scenario}". Use one of: {", ".join(SCENARIOS)}.')
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_files(folder)
        with tempfile.TemporaryDirectory(prefix=".simulating-", dir=folder) as scratch:
            rows = _write(Path(scratch), draw_chunks(SCENARIOS[scenario], subjects, seed))
            _publish(Path(scratch), folder)
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot write the cohort ({error.strerror}). Choose another folder."
        ) from None
    return rows


def _write(scratch: Path, chunks: Iterable[dict[str, pl.DataFrame]]) -> dict[str, int]:
    """Files bear no table's name yet, so that what a killed run leaves is never read as data."""
    rows = dict.fromkeys(TABLES, 0)
    with ExitStack() as stack:
        files = {table: stack.enter_context(_gzip(_partial(scratch, table))) for table in TABLES}
        truth_file = None
        for index, chunk in enumerate(chunks):
            for table, file in files.items():
                text = io.BytesIO()
                chunk[table].write_csv(
                    text, include_header=index == 0, datetime_format="%Y-%m-%d %H:%M:%S"
                )
                file.write(text.getbuffer())
                rows[table] += len(chunk[table])
            truth = chunk["truth"].to_arrow()
            if truth_file is None:
                truth_file = stack.enter_context(
                    pq.ParquetWriter(_partial(scratch, TRUTH), truth.schema)
                )
            truth_file.write_table(truth)
    return rows


def _publish(scratch: Path, folder: Path) -> None:
    """The tables arrive in one rename, and a truth file never lies beside other tables."""
    tables = scratch / "tables"
    tables.mkdir()
    receipt = {TRUTH: file_digest(_partial(scratch, TRUTH))}
    for table in TABLES:
        name = f"{table}.csv.gz"
        receipt[name] = file_digest(_partial(scratch, table))
        _partial(scratch, table).rename(tables / name)
    (tables / RECEIPT).write_text(json.dumps(receipt, indent=2))

    (folder / TRUTH).unlink(missing_ok=True)
    if (folder / "hosp").exists():
        (folder / "hosp").rename(scratch / "replaced")
    tables.rename(folder / "hosp")
    _partial(scratch, TRUTH).rename(folder / TRUTH)


def _refuse_foreign_files(folder: Path) -> None:
    hosp = folder / "hosp"
    try:
        receipt = dict(json.loads((hosp / RECEIPT).read_bytes()))
    except (OSError, TypeError, ValueError):
        receipt = {}
    found = sorted(hosp.iterdir()) if hosp.is_dir() else [hosp]
    for path in [*found, folder / TRUTH]:
        if path.name == RECEIPT or not path.exists():
            continue
        is_listed = path.is_file() and path.name in receipt
        if not (is_listed and receipt[path.name] == file_digest(path)):
            raise UsageError(
                f"{path} was not written by the simulator, or has changed since, so it will not "
                "be replaced. Choose an empty folder."
            )


@contextmanager
def _gzip(path: Path) -> Iterator[gzip.GzipFile]:
    """With no name and no time in the header, so that the same rows give the same bytes."""
    with (
        path.open("wb") as raw,
        igzip.IGzipFile("", "wb", 1, raw, mtime=0) as file,  # type: ignore[no-untyped-call]
    ):
        yield file


def _partial(scratch: Path, name: str) -> Path:
    return scratch / f"partial-{name}.tmp"
