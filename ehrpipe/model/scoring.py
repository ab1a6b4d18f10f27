"""Puts a stored model of any kind to use: risks, embeddings and the codes that move a risk."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from ehrpipe.config.convert import from_tree
from ehrpipe.config.task import Task
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.indices import Indices
from ehrpipe.model.behrt.predictor import BehrtPredictor, VisitIndex
from ehrpipe.model.blend import Blend, Logits, Predictor, mean_logits, risks_of
from ehrpipe.model.calibration import Calibration
from ehrpipe.model.composites import contained_outcomes, raised_to_parts
from ehrpipe.model.file_names import BLEND
from ehrpipe.model.frozen import SETUP, FrozenModel
from ehrpipe.model.occlusion import history_at, without_tokens, without_traits
from ehrpipe.model.site_rates import SiteRates
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.proportional import ProportionalHazards
from ehrpipe.tensors.shards import Shard, join_shards
from ehrpipe.tensors.vocabulary import EMPTY, Vocabulary

EXPLAINED_TOKENS = 2_000_000  # of the copies of a record that are scored at once


def open_members(
    folder: Path, names: Iterable[str], vocabulary: Vocabulary, device: str
) -> dict[str, Predictor]:
    features = Features(vocabulary)
    return {
        name: BehrtPredictor(folder, device)
        if name == "behrt"
        else ProportionalHazards.load(folder, name, features)
        for name in names
    }


def _composites(folder: Path) -> dict[int, list[int]]:
    """Only a frozen model knows its task."""
    if not (folder / SETUP).exists():
        return {}
    task = FrozenModel.open(folder).setup.settings["task"]
    return contained_outcomes(from_tree(Task, task, lambda _: SETUP))


class Scorer:
    """`visit_index` counts the shard's visits, and may come in any order.

    An `outcome` is a position in `outcomes`.
    """

    def __init__(self, bundle_folder: Path, device: str = "auto") -> None:
        try:
            if (Path(bundle_folder) / BLEND).exists():
                self._open_blend(Path(bundle_folder), device)
            else:
                self._open_behrt(Path(bundle_folder), device)
            self._site_rates = SiteRates.load(Path(bundle_folder))
            self._contained = _composites(Path(bundle_folder))
        except (FileNotFoundError, ValueError, KeyError, TypeError, SafetensorError):
            raise DamagedOutputError(
                f"{bundle_folder}: the model's files are damaged or do not belong together. "
                "Train it again."
            ) from None
        self.outcomes, self.horizons_days = self.blend.outcomes, self.blend.horizons_days

    def _open_blend(self, folder: Path, device: str) -> None:
        self.blend, self.calibration = Blend.load(folder), Calibration.load(folder)
        self.vocabulary = Vocabulary.load(folder)
        if self.vocabulary.digest != self.blend.vocabulary_digest:
            raise ValueError("the model was trained with another vocabulary")
        self.members = open_members(folder, self.blend.members, self.vocabulary, device)

    def _open_behrt(self, folder: Path, device: str) -> None:
        """A folder with BEHRT's files alone, as in format 1, whose config holds the offsets."""
        behrt = BehrtPredictor(folder, device)
        stored, self.members = behrt.stored, {"behrt": behrt}
        self.vocabulary = stored.vocabulary
        self.blend = Blend(
            stored.outcomes,
            stored.horizons_days,
            stored.edges_days,
            stored.vocabulary.digest,
            members=("behrt",),
            in_use=("behrt",),
        )
        self.calibration = Calibration(np.array([stored.offsets or (0.0,)], np.float32), "")

    def logits(self, shard: Shard, visit_index: VisitIndex) -> Logits:
        """The mean over the members in use, before calibration."""
        visits: Indices = np.asarray(visit_index, dtype=np.int64)
        if ((visits < 0) | (visits >= len(shard.gap_days))).any():
            raise IndexError(f"visit_index must lie among the shard's {len(shard.gap_days)} visits")
        return mean_logits([self.members[name].logits(shard, visits) for name in self.blend.in_use])

    def all_risks(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float64]:
        """(visits, outcomes, horizons): each outcome's cumulative incidence, calibrated."""
        return self._risks_at(shard, visit_index, self.horizons_days)

    def curves(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float64]:
        """As `all_risks`, at the end of every time bin."""
        return self._risks_at(shard, visit_index, self.blend.bin_edges_days[1:])

    def _risks_at(
        self, shard: Shard, visit_index: VisitIndex, days: Sequence[int]
    ) -> NDArray[np.float64]:
        logits = self.calibration.applied(self.logits(shard, visit_index))
        risks = raised_to_parts(risks_of(logits, self.blend.bin_edges_days, days), self._contained)
        if self._site_rates:  # each outcome has its own factor, which can undo their order
            risks = raised_to_parts(self._site_rates.applied(risks, days), self._contained)
        return risks

    def risks(self, shard: Shard, visit_index: VisitIndex, outcome: int = 0) -> NDArray[np.float64]:
        """(visits, horizons)."""
        return self.all_risks(shard, visit_index)[:, outcome]

    def embeddings(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float32]:
        """(visits, width): what BEHRT's hazard head reads, whether or not BEHRT is in use."""
        behrt = self.members.get("behrt")
        if not isinstance(behrt, BehrtPredictor):
            raise UsageError(
                f"A model of the kind {self.blend.members[0]} has no embeddings. "
                "Train with model.kind=blend or model.kind=behrt."
            )
        return behrt.embeddings(shard, visit_index)

    def explain(
        self, shard: Shard, visit_index: int, top: int = 5, outcome: int = 0
    ) -> list[tuple[int, float]]:
        """(code ID, risk less the risk without that code) at the longest horizon, largest first.

        It describes the model, and says nothing of cause and effect.
        """
        record = history_at(shard, visit_index)
        codes = np.unique(record.codes[record.codes != EMPTY])
        variants = (without_tokens(record, record.codes == code) for code in codes)
        return _largest(codes, self._changes(record, variants, outcome), top)

    def explain_traits(
        self, shard: Shard, visit_index: int, top: int = 5, outcome: int = 0
    ) -> list[tuple[int, float]]:
        """As `explain`, for static traits. Their IDs are positions in `vocabulary.traits`."""
        record = history_at(shard, visit_index)
        traits = np.unique(record.trait_codes)
        variants = (without_traits(record, record.trait_codes == trait) for trait in traits)
        return _largest(traits, self._changes(record, variants, outcome), top)

    def _changes(
        self, record: Shard, variants: Iterator[Shard], outcome: int
    ) -> NDArray[np.float64]:
        def risks(records: Shard) -> NDArray[np.float64]:
            last_visits = records.subject_offsets[1:] - 1
            return self.risks(records, last_visits, outcome)[:, np.argmax(self.horizons_days)]

        found = [risks(record)]
        while some := list(islice(variants, EXPLAINED_TOKENS // len(record.codes) + 1)):
            found.append(risks(join_shards(some)))
        return np.asarray(found[0] - np.concatenate(found)[1:])


def _largest(
    ids: NDArray[np.int32], changes: NDArray[np.float64], top: int
) -> list[tuple[int, float]]:
    order = np.argsort(-np.abs(changes), kind="stable")[:top]
    return [(int(ids[index]), float(changes[index])) for index in order]
