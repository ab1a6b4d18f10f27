"""A model's risks on `tuning`, by which settings can be chosen with no look at `held_out`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.label_arrays import landmark_keys, read_landmarks
from ehrpipe.evaluation.metrics import score_risks
from ehrpipe.facts import Estimate
from ehrpipe.model.families import logits_at, stored_member
from ehrpipe.model.scoring import Scorer
from ehrpipe.store.arrow import read_table, write_table
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData

_RISKS = "risks.arrow"


@stage(version=1)
def tuning(
    folder: Path,
    data: TrainingData,
    model: Entry[Any],
    members: Mapping[str, Entry[Any]],
    device: str,
) -> None:
    """For the first outcome at its longest horizon.

    A small cohort's model has learnt from `tuning` too, so each member's fit without it stands in.
    """
    prepared, scorer = data.prepared, Scorer(model.folder, device)
    scorer.in_use = {
        name: stored_member(entry.folder, name, prepared, device, without_tuning=True)
        for name, entry in members.items()
    }
    landmarks, days = read_landmarks(prepared), max(prepared.horizons_of(0))
    rows = landmarks.in_split("tuning") & landmarks.at_risk(0)
    own = landmarks[rows]
    risks = scorer.calibration.risks(
        logits_at(scorer, prepared, own), scorer.bin_edges_days, [days], {}
    )
    columns = {
        "landmark": landmark_keys(prepared).filter(pa.array(rows, pa.bool_())),
        "person": own.person,
        "duration_days": own.duration_days[:, 0],
        "event": own.event[:, 0].astype(np.int64),
        "risk": risks[:, 0, 0],
    }
    write_table(pa.table(columns), folder / _RISKS)


def auc_gain(entry: Entry[Any], other: Entry[Any], horizon_days: float) -> Estimate | None:
    """The first's AUC less the other's, on the landmarks that are in `tuning` for both."""
    ours, theirs = (read_table(each.path(_RISKS)) for each in (entry, other))
    twins = pc.index_in(ours["landmark"], value_set=theirs["landmark"])
    ours, theirs = ours.filter(twins.is_valid()), theirs.take(twins.drop_null())
    days, event, person, risk = (
        ours[name].to_numpy() for name in ("duration_days", "event", "person", "risk")
    )
    rivals = {"other": theirs["risk"].to_numpy()}
    _, found = score_risks(risk, Outcomes(days, event, horizon_days), person, rivals)
    return found.get("other/auc_difference")
