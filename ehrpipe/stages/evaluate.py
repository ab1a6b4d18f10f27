"""evaluate: the predictions against the labels of `held_out`."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from ehrpipe.config.settings import EvaluationSettings
from ehrpipe.engine.stage import stage
from ehrpipe.results.prepared import TrainingData
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS


@dataclass(frozen=True)
class EvaluateFacts:
    metrics: dict[str, Any]


def has_scikit_learn() -> bool:
    """Baselines that were skipped for want of it are made once it is there."""
    try:
        return find_spec("sklearn") is not None
    except (ImportError, ValueError):
        return False


@stage(version=2)
def evaluate(
    folder: Path,
    data: TrainingData,
    predictions: Entry[Any],
    evaluation_settings: EvaluationSettings,
    seed: int,
    installed_libraries: bool,
) -> EvaluateFacts:
    from ehrpipe.evaluation.evaluate import evaluate as measure

    names = [f"risk_{days}d" for days in data.task.horizons_days]
    table = pq.ParquetFile(predictions.file(PREDICTIONS)).read(names)
    risks = np.column_stack([table[name].to_numpy() for name in names])
    baselines = evaluation_settings.baselines
    return EvaluateFacts(measure(data.prepared, risks, seed=seed, baselines=baselines))
