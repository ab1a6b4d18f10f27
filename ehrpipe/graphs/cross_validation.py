"""With `splits.folds`, the study's graph runs once more for each fold, which it holds out.

learning.py then fits a model to each. The run's own study holds nobody out.
"""

from dataclasses import replace

from ehrpipe.engine.executor import Executor
from ehrpipe.engine.plan import Plan
from ehrpipe.graphs.study import Checked, labelled
from ehrpipe.store.records import FOLD_DATA
from ehrpipe.tables.splits import fold_ranges


def prepare_folds(run: Executor, plan: Plan, checked: Checked) -> None:
    """A fold's rows are those that have passed, with other splits and their own vocabulary."""
    study = checked.study
    if not (study and study.labels and plan.config.splits.folds):
        return
    plan = replace(plan, binding=study.data.reading.binding)
    for number, fold in enumerate(fold_ranges(study.data.kept, study.labels, plan.config.splits)):
        with run.in_fold(FOLD_DATA, number) as within:
            own = replace(checked, study=labelled(within, plan, study.data, fold))
            own.shards(within)
            own.futures(within)
