"""fit: a model that needs no GPU. `linear`, `boosted` and the prior-use baseline get a job each."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from ehrpipe.config.settings import Config
from ehrpipe.engine.stage import Job, stage
from ehrpipe.errors import UsageError
from ehrpipe.evaluation.names import Learner
from ehrpipe.store.entries import intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.training_data import TrainingData

NO_LIBRARY = "LightGBM cannot be imported here. Install it with `pip install lightgbm`."


@dataclass(frozen=True)
class FitFacts:
    folds: int
    landmarks: int  # that it learnt from
    available: int  # more, where memory held only a sample
    parameters: int


def without_fold(folder: Path, fold: int) -> Path:
    """Where an entry has the model that did not learn from this fold. Fold 0 is `tuning`."""
    return folder / f"without-fold-{fold}"


@stage(version=4, outlives_releases=True)
def fit(folder: Path, data: TrainingData, learner: Learner, seed: int) -> FitFacts:
    from ehrpipe.model.tabular.learners import learn

    learnt = learn(learner, data.prepared, seed)
    for fold, model in enumerate(learnt.by_fold):
        without_fold(folder, fold).mkdir()
        model.save(without_fold(folder, fold), learner)
    learnt.model.save(folder, learner)
    folds = len(learnt.by_fold)
    return FitFacts(folds, learnt.landmarks, learnt.available, learnt.model.parameters)


def fit_jobs(
    out: Folder, data: TrainingData, config: Config
) -> tuple[dict[str, Job[FitFacts]], dict[str, str]]:
    """By learner: the jobs that the model and its baselines need, and why any is left out."""
    kind, compared = config.model.kind, config.evaluation.baselines
    families: tuple[Learner, ...] = ("linear", "boosted")
    wanted = {kind, "linear"} if config.model.has_linear_path else {kind}
    learners = [name for name in families if compared or wanted & {name, "blend"}]
    if compared:
        learners.append("prior-use")
    jobs: dict[str, Job[FitFacts]] = {
        name: fit(data, name, config.training.seed if name == "boosted" else 0).of(name)
        for name in learners
    }
    if "boosted" not in jobs or intact_entry(jobs["boosted"].location(out)) or _can_boost():
        return jobs, {}
    if kind == "boosted":
        raise UsageError(f"model.kind: is boosted, but {NO_LIBRARY}")
    del jobs["boosted"]
    return jobs, {"boosted": NO_LIBRARY}


def _can_boost() -> bool:
    try:
        import_module("torch")  # it brings the OpenMP library that LightGBM needs
        import_module("ehrpipe.model.tabular.fit_trees")
    except (ImportError, OSError):
        return False
    return True
