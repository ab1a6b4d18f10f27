"""The cohort rules on a small delivery, without the store and the gate."""

from ehrpipe.cohort.follow_up import settle_follow_up
from ehrpipe.cohort.labels import build_labels
from ehrpipe.cohort.partition import PartitionTables
from ehrpipe.cohort.records import record_tokens
from ehrpipe.tables.splits import with_splits
from ehrpipe.tables.tokens import token_rows
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary


def labelled(frames, config, *, scoring=False):
    """The partition's tables, its label rows and their facts."""
    ends = config.source.follow_up_ends
    tables = PartitionTables(
        with_splits(frames["subjects"], frames["stays"], config.splits, supplied=False),
        *(frames[name] for name in ("stays", "visits", "periods", "withheld", "cohort_table")),
        frames["events"].lazy(),
        has_visit_table=config.source.visits is not None,
    )
    rule = settle_follow_up(
        config.source, config.task, [tables], has_periods=bool(ends.periods), scoring=scoring
    )
    return tables, *build_labels(tables, config.task, rule, config.splits)


def records(tables, labels, task):
    """For each landmark, the codes of each visit that the model is given."""
    vocabulary = Vocabulary(SPECIAL_CODES)
    if task.landmarks.kind == "visit_end":
        tokens = token_rows(tables.visits, tables.events.collect(), vocabulary)
    else:
        _, tokens = record_tokens(tables, labels, vocabulary)
    codes = tokens.group_by("visit_index", maintain_order=True).agg("code")["code"].to_list()
    return [
        [sorted(visit) for visit in codes[last - number : last + 1]]
        for last, number in labels.select("visit_index", "visit_id").rows()
    ]
