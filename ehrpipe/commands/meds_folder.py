"""Puts a MEDS export in its folder. It replaces an earlier export's files, and touches no other."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from ehrpipe.errors import UsageError
from ehrpipe.store.documents import write_text
from ehrpipe.store.entries import file_digest

DATASET, TASK = "metadata/dataset.json", "metadata/task.json"
# Each file that an export wrote, with the digests that it may have.
_WRITTEN = "metadata/ehrpipe_files.json"
_FORMAT_1 = re.compile(
    r"data/(train|tuning|held_out)/\d+\.parquet"
    r"|metadata/((codes|subject_splits|subject_ids)\.parquet|(dataset|task)\.json)"
)

Digests = dict[str, list[str]]


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _digests(folder: Path, names: list[str]) -> Digests:
    return {name: [file_digest(folder / name)] for name in names}


def _earlier_export(to: Path) -> Digests | None:
    with suppress(OSError, ValueError, AttributeError):
        listed = json.loads((to / _WRITTEN).read_bytes())
        return {name: listed[name] for name in listed.keys() & _files(to)}
    with suppress(OSError, ValueError, KeyError, TypeError):
        # Format 1 kept no list, but its files follow from its task.
        if json.loads((to / DATASET).read_bytes())["etl_name"] == "ehrpipe":
            horizons = json.loads((to / TASK).read_bytes())["horizons_days"]
            labels = {f"labels/{days}d.parquet" for days in horizons}
            return _digests(to, [n for n in _files(to) if n in labels or _FORMAT_1.fullmatch(n)])
    return None


def _refusal(to: Path, problem: str) -> UsageError:
    return UsageError(f"--to {to}: {problem} Give a new folder.")


def files_to_replace(to: Path) -> Digests:
    """Refuses a folder that is someone else's, and an exported file that has since been edited."""
    if not to.exists() or (to.is_dir() and not any(to.iterdir())):
        return {}
    earlier = _earlier_export(to)
    if earlier is None:
        raise _refusal(to, "it holds files that ehrpipe did not export.")
    for name, digests in earlier.items():
        if file_digest(to / name) not in digests:
            raise _refusal(to, f"{name} is not as ehrpipe exported it, and will not be replaced.")
    return earlier


def move_into(new: Path, to: Path, mode: int) -> None:
    """The old files go before the new ones come, so the folder never mixes two exports.

    MEDS readers need `dataset.json`. It goes first and comes last, so that an export that was
    interrupted cannot pass for a whole one, and the next export repairs it.
    """
    earlier, names = files_to_replace(to), sorted(_files(new), key=DATASET.__eq__)
    written = _digests(new, names)
    if not (to / "metadata").exists():
        write_text(new / _WRITTEN, json.dumps(written, indent=1), mode)
        new.replace(to)
        return
    for name in names:
        is_blocked = any(parent.is_file() for parent in (to / name).parents)
        if is_blocked or (name not in earlier and os.path.lexists(to / name)):
            raise _refusal(to, f"{name} is in the way, and ehrpipe did not export it.")

    either = {name: earlier.get(name, []) + written.get(name, []) for name in earlier | written}
    write_text(to / _WRITTEN, json.dumps(either, indent=1), mode)
    for name in sorted(earlier, key=DATASET.__ne__):
        (to / name).unlink()
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # it still holds something
                (to / folder).rmdir()
    for name in names:
        for folder in reversed(Path(name).parents[:-1]):
            if not (to / folder).exists():
                (to / folder).mkdir()
                (to / folder).chmod((new / folder).stat().st_mode)
        (new / name).replace(to / name)
    write_text(to / _WRITTEN, json.dumps(written, indent=1), mode)
