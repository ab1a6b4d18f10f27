"""Writes a cohort with a known hazard in MIMIC-IV's layout."""

import gzip
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import get_args

import pyarrow.parquet as pq
from isal import igzip

from ehrpipe.errors import UsageError
from ehrpipe.simulation.layout import Chunk, draw_chunks
from ehrpipe.simulation.scenarios import ScenarioName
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
    if scenario not in (names := get_args(ScenarioName)):
        raise UsageError(f'There is no scenario "{scenario}". Use one of: {", ".join(names)}.')
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_files(folder)
        with tempfile.TemporaryDirectory(prefix=".simulating-", dir=folder) as scratch:
            rows = _write(Path(scratch), draw_chunks(scenario, subjects, seed))
            _publish(Path(scratch), rows, folder)
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot write the cohort ({error.strerror}). Choose another folder."
        ) from None
    return rows


def _write(scratch: Path, chunks: Iterable[Chunk]) -> dict[str, int]:
    """Files bear no table's name yet, so that what a killed run leaves is never read as data."""
    rows: dict[str, int] = {}
    with ExitStack() as stack:
        files, truth_file = {}, None
        for tables, truth in chunks:
            for name, table in tables.items():
                if is_first := name not in files:
                    files[name] = stack.enter_context(_gzip(_partial(scratch, name)))
                text = io.BytesIO()
                table.write_csv(text, include_header=is_first, datetime_format="%Y-%m-%d %H:%M:%S")
                files[name].write(text.getbuffer())
                rows[name] = rows.get(name, 0) + len(table)
            truth_file = truth_file or stack.enter_context(
                pq.ParquetWriter(_partial(scratch, TRUTH), truth.to_arrow().schema)
            )
            truth_file.write_table(truth.to_arrow())
    return rows


def _publish(scratch: Path, names: Iterable[str], folder: Path) -> None:
    """The tables arrive in one rename, and a truth file never lies beside other tables."""
    tables = scratch / "tables"
    tables.mkdir()
    receipt = {TRUTH: file_digest(_partial(scratch, TRUTH))}
    for table in names:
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
