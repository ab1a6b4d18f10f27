"""worklist: the scored landmarks in order of risk, with what raises the highest risks most."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrpipe.cohort.worklist import Shortlist, end_of_delivery
from ehrpipe.config.convert import suggestion
from ehrpipe.config.task import Task
from ehrpipe.engine.request import Worklist
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.errors import UsageError
from ehrpipe.progress import progress
from ehrpipe.sources.cells.times import TIME
from ehrpipe.stages.labels import partition_tables
from ehrpipe.stages.score import ScoreFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS
from ehrpipe.store.frames import read_frame, write_frame
from ehrpipe.tensors.shards import Shard, open_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, UNK

if TYPE_CHECKING:
    from ehrpipe.model.scoring import Scorer

EXPLAINED_ROWS = 200  # unless `top` asks for more: each takes a scoring for each of its codes
_UNKNOWN = SPECIAL_CODES[UNK]


def ranked_by(asked: Worklist, task: Task) -> tuple[int, int]:
    """The outcome's position and the horizon."""
    names, horizons = task.outcome_names, task.horizons_days
    if asked.outcome not in (None, *names):
        remedy = suggestion(str(asked.outcome), names) or f"It has: {', '.join(names)}."
        raise UsageError(f'--outcome: the model has no outcome "{asked.outcome}". {remedy}')
    if asked.horizon_days not in (None, *horizons):
        raise UsageError(f"--horizon: choose one of the model's: {', '.join(map(str, horizons))}.")
    return names.index(asked.outcome or names[0]), asked.horizon_days or max(horizons)


def settle_shortlist(asked: Worklist, task: Task, records: Iterable[Entry[None]]) -> Shortlist:
    end = end_of_delivery(map(partition_tables, records))
    as_of, is_now = asked.as_of or end.time, asked.as_of is None
    day = asked.named_day or as_of.date()
    return Shortlist(as_of, *ranked_by(asked, task), is_now, end, day, asked.max_age_days)


def _reasons(
    scorer: "Scorer", shard: Shard, visit: int, outcome: int, most: int, texts: Mapping[str, str]
) -> str:
    vocabulary, every = scorer.vocabulary, len(scorer.vocabulary) + len(scorer.vocabulary.traits)
    found = [
        (change, vocabulary.codes[code], vocabulary.base_codes[vocabulary.base_ids[code]])
        for code, change in scorer.explain(shard, visit, every, outcome)
    ] + [
        (change, vocabulary.traits[trait], vocabulary.traits[trait])
        for trait, change in scorer.explain_traits(shard, visit, every, outcome)
    ]
    raising = sorted((one for one in found if one[0] > 0 and one[1] != _UNKNOWN), reverse=True)
    return "; ".join(
        f"{code}{f' ({texts[base]})' if base in texts else ''} {change:+.3f}"
        for change, code, base in raising[:most]
    )


@stage(version=2)
def worklist(
    folder: Path,
    model: Digested[Path],
    descriptions: Mapping[str, str],
    risks: Entry[Any],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    shortlist: Shortlist,
    asked: Worklist,
    device: str,
) -> ScoreFacts:
    from ehrpipe.model.scoring import Scorer

    scorer = Scorer(model.value, device)
    rows = (
        read_frame(risks, PREDICTIONS.removesuffix(".parquet"))
        .filter(outcome=scorer.outcomes[shortlist.outcome])
        .sort(f"risk_{shortlist.horizon_days}d", "subject_id", descending=[True, False])
        .slice(0, asked.top)
    )
    places = pl.concat(
        read_frame(entry, "labels", "subject_id", "visit_index").with_columns(shard=number)
        for number, entry in enumerate(labels)
    )
    explained = rows.select("subject_id").head((asked.top or EXPLAINED_ROWS) * bool(asked.reasons))
    opened, reasons = [open_shard(entry.folder) for entry in shards], {}
    with progress("worklist", "subjects explained", len(explained)) as advance:
        for subject, visit, shard in explained.join(places, "subject_id").rows():
            reasons[subject] = _reasons(
                scorer, opened[shard], visit, shortlist.outcome, asked.reasons, descriptions
            )
            advance(1)
    listed = rows.select(
        pl.int_range(1, pl.len() + 1).alias("rank"),
        pl.all(),
        as_of=pl.lit(shortlist.as_of, TIME),
        landmark_age_days=shortlist.age_days.round(2),
        reasons=pl.Series(
            [reasons.get(subject) for subject in rows["subject_id"]], dtype=pl.String
        ),
    )
    write_frame(listed, folder, PREDICTIONS.removesuffix(".parquet"))
    return ScoreFacts(len(listed))
