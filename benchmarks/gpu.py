"""Tries a GPU: the CUDA tests, a pretraining, a training and the training benchmark.

    python benchmarks/gpu.py [OUT]

It needs only the libraries of `ehrpipe train`, and runs from a checkout uninstalled.
OUT is a folder of `ehrpipe prepare`. It is only read, and the model is thrown away. Without it, a
cohort is made up. A part that fails does not stop the others, and makes the exit code 1.
"""

import argparse
import logging
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from training import benchmark

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.config.task import Outcome, Task
from ehrpipe.errors import EhrpipeError
from ehrpipe.model.behrt.devices import choose_device
from ehrpipe.model.behrt.distributed import TrainingSpec
from ehrpipe.model.behrt.training import train_networks
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.store.folder import Folder
from ehrpipe.store.training_data import training_data
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.shards import open_shard
from tests.model import gpu_checks
from tests.tensors.cohorts import prepare, random_subjects, with_details

COMPARED_VISITS = 2000

Cohort = tuple[Prepared, ModelSettings, TrainingSettings]


def stored_cohort(root: Path) -> Cohort:
    out = Folder.open(root)
    record = history.latest_passed(out, "shards")
    config = history.config_of(record)
    # The model that it would start from may be on another machine.
    training = replace(config.training, pretrained_from=None, freeze_encoder=False)
    return training_data(out, record).prepared, config.network, training


def train_and_score(folder: Path, device: str, cohort: Cohort | None, subjects: int) -> None:
    prepared, model, training = cohort or (
        prepare(folder, with_details(random_subjects(subjects, most_codes=30, hazard_ratio=5))),
        ModelSettings(),
        TrainingSettings(pretraining_epochs=1, cross_validate=False),
    )
    saved = folder / "model"
    saved.mkdir()
    logging.getLogger("ehrpipe.model").setLevel(logging.INFO)
    spec = TrainingSpec(prepared, model, replace(training, device=device), folder / "checkpoints")
    if cohort is None:  # each of its visits is followed until death, as pretraining needs
        start = folder / "pretrained"
        start.mkdir()
        train_networks(replace(spec, checkpoints=folder / "first", pretrains=True), start)
        spec = replace(spec, start=start, task=Task("mortality", Outcome(event="death")))
    train_networks(spec, saved)
    Scorer.of_members(saved, prepared.outcomes, prepared.horizons_days, {"behrt": 1})

    shard = max(map(open_shard, prepared.shards), key=lambda shard: len(shard.gap_days))
    visits = np.arange(min(len(shard.gap_days), COMPARED_VISITS))
    on_cpu, on_device = (Scorer(saved, name).all_risks(shard, visits) for name in ("cpu", device))
    gap = np.abs(on_cpu - on_device).max()
    print(f"The risks of {len(visits):,} visits differ from the CPU's by at most {gap:.1e}")
    assert gap < 1e-3


def passes(name: str, part: Callable[[Path], None]) -> bool:
    start = time.perf_counter()
    try:
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))
    except Exception:
        print(f"{traceback.format_exc()}FAILED: {name}", flush=True)
        return False
    print(f"passed: {name} ({time.perf_counter() - start:.0f} s)", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", nargs="?", type=Path, metavar="OUT", help="a prepared folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parts = ["tests", "training", "benchmark"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--subjects", type=int, default=20_000, help="of the made-up cohort")
    parser.add_argument("--seconds", type=float, default=10, help="per contender and round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    try:
        device = choose_device(arguments.device)
        cohort = arguments.out and stored_cohort(arguments.out)
    except EhrpipeError as error:
        sys.exit(str(error))

    work: dict[str, Callable[[Path], None]] = {}
    if "tests" in arguments.only:
        for check in gpu_checks.ON_CUDA if device.type == "cuda" else gpu_checks.ON_ANY_DEVICE:
            work[check.__name__.replace("_", " ")] = partial(check, device=device.type)
    if "training" in arguments.only:
        work["training"] = partial(
            train_and_score, device=device.type, cohort=cohort, subjects=arguments.subjects
        )
    if "benchmark" in arguments.only:
        work["benchmark"] = lambda _: benchmark(device, arguments.seconds, arguments.rounds)
    if failed := [name for name, part in work.items() if not passes(name, part)]:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
