"""freeze: the trained predictor and the way its data was read, in one folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ehrpipe.engine.stage import stage
from ehrpipe.model.frozen import Setup, write_frozen
from ehrpipe.store.entries import Entry


@stage(version=1)
def freeze(
    folder: Path, model: Entry[Any], setup: Setup, crosswalks: Mapping[str, Entry[None]]
) -> None:
    write_frozen(folder, model, setup, crosswalks)
