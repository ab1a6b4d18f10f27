"""Run records, the log of promotions, and the marks of ehrpipe's own files, in formats 1 and 2."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

_EXPORTED = re.compile(
    r"data/(train|tuning|held_out)/\d+\.parquet"
    r"|metadata/((codes|subject_splits|subject_ids)\.parquet|(dataset|task)\.json)"
)


def exported_files(folder: Path) -> list[str]:
    """A MEDS export of format 1 kept no list of its files, but they follow from its task."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((folder / "metadata/dataset.json").read_bytes())["etl_name"] == "ehrpipe":
            horizons = json.loads((folder / "metadata/task.json").read_bytes())["horizons_days"]
            labels = {f"labels/{days}d.parquet" for days in horizons}
            names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
            return [name for name in names if name in labels or _EXPORTED.fullmatch(name)]
    return []


def holds_scores(path: Path) -> bool:
    """The summary of format 1 has no digest of its scores, so they are told by their columns."""
    with suppress(OSError, pa.ArrowException), path.open("rb") as file:
        if path.suffix.lower() == ".csv":
            header = file.read(100).decode(errors="replace")
        else:
            header = ",".join(pq.read_schema(file).names)
        return header.startswith("subject_id,prediction_time,risk_")
    return False
