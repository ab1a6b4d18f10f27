"""blend: the members in one folder, with the choice of those in use, and their calibration."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.config.convert import to_tree
from ehrpipe.config.model import ModelSettings
from ehrpipe.engine.stage import stage
from ehrpipe.model.file_names import HISTORY
from ehrpipe.stages.fit import FitFacts, without_fold
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData


@dataclass(frozen=True)
class BlendFacts:
    model: dict[str, Any]  # what the summary says of it


@stage(version=3, outlives_releases=True)
def blend(
    folder: Path,
    data: TrainingData,
    model_settings: ModelSettings,
    members: Mapping[str, Entry[Any]],
    linear_path: Entry[FitFacts] | None,
    device: str,
) -> BlendFacts:
    from ehrpipe.model.blending import assemble, complete_behrt

    for entry in members.values():
        for name in entry.files:
            if "/" not in name:
                shutil.copyfile(entry.file(name), folder / name)
    if linear_path:
        folds = range(linear_path.facts.folds)
        complete_behrt(folder, [without_fold(linear_path.folder, fold) for fold in folds])
    judged = {
        name: folder if name == "behrt" else without_fold(entry.folder, 0)
        for name, entry in members.items()
    }
    choice, calibration = assemble(data.prepared, judged, model_settings.kind, device, folder)

    fitted = {name: vars(entry.facts) for name, entry in members.items() if name != "behrt"}
    without_behrt: dict[str, Any] = {
        "device": "cpu",
        "parameters": sum(facts["parameters"] for facts in fitted.values()),
        "best_epoch": None,
        "epochs": [],
        "from_another_model": False,
        "frozen_encoder": False,
    }
    offsets = calibration.offsets.tolist()
    model = (members["behrt"].facts.model if "behrt" in members else without_behrt) | {
        "settings": to_tree(model_settings),
        "members": list(members),
        "in_use": choice.in_use,
        "reason": choice.reason,
        "fitted": fitted,
        "recalibration": {
            "offsets": offsets[0] if calibration.offsets.any() else None,
            "by_outcome": dict(zip(data.prepared.outcomes, offsets, strict=True)),
            "note": calibration.note,
        },
    }
    (folder / HISTORY).write_text(json.dumps(model, indent=2) + "\n", encoding="utf-8")
    return BlendFacts(model)
