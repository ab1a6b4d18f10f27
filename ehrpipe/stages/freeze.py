"""freeze: the trained predictor and the way its data was read, in one folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ehrpipe.engine.stage import Digested, stage
from ehrpipe.model.frozen import Setup, write_frozen
from ehrpipe.registry.history import KEPT_MODEL
from ehrpipe.store.entries import Entry


@stage(version=1)
def freeze(
    folder: Path, model: Entry[Any], setup: Setup, crosswalks: Mapping[str, Entry[None]]
) -> None:
    write_frozen(folder, model, setup, crosswalks)


@stage(version=1, name=KEPT_MODEL)
def keep(folder: Path, frozen_model: Digested[Path]) -> None:
    """A model from elsewhere, so that an evaluation's folder can explain its own risks."""
    shutil.copytree(frozen_model.value, folder, dirs_exist_ok=True)
