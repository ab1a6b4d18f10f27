"""`init`: a first config for a delivery, drafted from its tables' headers."""

from dataclasses import dataclass
from pathlib import Path

from ehrpipe.engine.plan import CONFIG_NAME
from ehrpipe.errors import UsageError
from ehrpipe.locations import Data
from ehrpipe.sources.detect import detect_preset
from ehrpipe.sources.draft import UNSETTLED, draft_mapping, draft_preset
from ehrpipe.sources.listing import list_parts
from ehrpipe.store.documents import write_text


@dataclass(frozen=True)
class Draft:
    path: Path
    is_beside_data: bool  # so commands find it without --config
    preset: str | None
    unsettled: dict[int, str]  # the lines that the user has to decide on, by number


def write_draft(data: Data, preset: str | None, config: Path | None) -> Draft:
    files = list_parts(data)
    beside = data / CONFIG_NAME if isinstance(data, Path) and data.is_dir() else None
    path = config or beside or Path(CONFIG_NAME)
    if path.exists():
        raise UsageError(f"{path} exists and was left as it is. Write elsewhere with --config.")
    preset = preset or detect_preset(files)
    text = draft_preset(preset) if preset else draft_mapping(files)
    try:
        write_text(path, text, 0o644)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Write elsewhere with --config.") from None
    lines = enumerate(text.splitlines(), start=1)
    unsettled = {number: line.strip() for number, line in lines if UNSETTLED in line}
    return Draft(path, path == beside, preset, unsettled)
