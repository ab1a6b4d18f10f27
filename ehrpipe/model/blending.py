"""Makes one model of fitted members. It scores no landmark of `held_out`, which chooses nothing."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ehrpipe.evaluation.landmarks import Landmarks, read_landmarks
from ehrpipe.indices import Indices
from ehrpipe.model.behrt.predictor import BehrtPredictor
from ehrpipe.model.behrt.storage import add_linear_paths
from ehrpipe.model.blend import Blend, Logits, mean_logits, risks_of
from ehrpipe.model.calibration import Calibration
from ehrpipe.model.fit_calibration import calibrate, worth_scoring
from ehrpipe.model.hazards import time_bins
from ehrpipe.model.members import Choice, as_asked, choose_members
from ehrpipe.model.scoring import open_members
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.proportional import ProportionalHazards
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.shards import Shard, open_shard
from ehrpipe.tensors.vocabulary import Vocabulary


def logits_at(
    prepared: Prepared, landmarks: Landmarks, predict: Callable[[Shard, Indices], Logits]
) -> Logits:
    """For some landmarks of the label files, in their order."""
    return np.concatenate(
        [
            predict(open_shard(folder), landmarks.visit_index[landmarks.shard == number])
            for number, folder in enumerate(prepared.shards)
        ]
    )


def complete_behrt(folder: Path, linear_by_fold: Sequence[Path]) -> None:
    features = Features(Vocabulary.load(folder))
    by_fold = [ProportionalHazards.load(source, "linear", features) for source in linear_by_fold]
    add_linear_paths(folder, by_fold)


def assemble(
    prepared: Prepared, members: Mapping[str, Path], kind: str, device: str, folder: Path
) -> tuple[Choice, Calibration]:
    """Adds to the members' own files in `folder`.

    `members` has where each one's first fold is stored. That fold's model did not learn from
    `tuning`, which can therefore judge it.
    """
    vocabulary, edges = Vocabulary.load(prepared.vocabulary), time_bins(prepared.horizons_days)
    vocabulary.save(folder)
    landmarks = read_landmarks(prepared)
    tuning, logits = landmarks[landmarks.in_split("tuning")], {}
    for name, source in members.items():
        member = open_members(source, [name], vocabulary, device)[name]
        is_behrt = isinstance(member, BehrtPredictor)
        predict = partial(member.logits, fold=0) if is_behrt else member.logits  # type: ignore[call-arg]
        logits[name] = logits_at(prepared, tuning, predict)
    order = np.argsort(tuning.subject, kind="stable")  # no sum may depend on the partitions
    tuning, logits = tuning[order], {name: each[order] for name, each in logits.items()}

    if kind == "blend":
        risks = {name: risks_of(own, edges, prepared.horizons_days) for name, own in logits.items()}
        choice = choose_members(risks, tuning, prepared.horizons_days)
    else:
        choice = as_asked(kind)

    known = landmarks[~landmarks.in_split("held_out")]
    scored, in_use = (
        known[worth_scoring(known)],
        open_members(folder, choice.in_use, vocabulary, device),
    )
    mean = mean_logits([logits_at(prepared, scored, member.logits) for member in in_use.values()])
    order = np.argsort(scored.subject, kind="stable")
    calibration = calibrate(known, scored[order], mean[order], edges, prepared.horizons_days)

    Blend(
        prepared.outcomes,
        prepared.horizons_days,
        edges,
        vocabulary.digest,
        tuple(members),
        choice.in_use,
    ).save(folder)
    calibration.save(folder)
    return choice, calibration
