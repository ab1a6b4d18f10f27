"""The files of a stored model. Each tabular member adds `NAME.safetensors` to these."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store.documents import read_document
from ehrpipe.store.folder import MANIFEST
from ehrpipe.store.upgrade.old_models import upgraded_files

BLEND, CALIBRATION = "blend.json", "calibration.json"
SITE_RATES = "site-rates.json"  # only in a model that was recalibrated
SETUP = "frozen.json"  # how the training tables were read
WEIGHTS, CONFIG, HISTORY = "model.safetensors", "config.json", "history.json"  # BEHRT's
PRETRAINED_WEIGHTS, PRETRAINED = "pretrained.safetensors", "pretrained.json"  # what it started from


def read_model_files(folder: Path) -> dict[str, bytes]:
    """By name, as today's format has them."""
    indexes = (folder / name for name in (BLEND, CONFIG, PRETRAINED))
    index = next(filter(Path.is_file, indexes), None)
    if index is None:
        raise UsageError(f"{folder}: holds no model. Train one with `ehrpipe train`.")
    read_document(index)  # refuses a newer format
    paths = (path for path in folder.iterdir() if path.is_file() and path.name != MANIFEST)
    with damage_in(folder):
        return upgraded_files({path.name: path.read_bytes() for path in paths})


@contextmanager
def damage_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError, TypeError, SafetensorError):
        raise DamagedOutputError(
            f"{folder}: the model's files are damaged or do not belong together. Train it again."
        ) from None


def crosswalk_file(table: str) -> str:
    return f"crosswalk-{table}.parquet"
