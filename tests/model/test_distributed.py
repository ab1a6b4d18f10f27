import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ehrpipe.config.model import TrainingSettings
from ehrpipe.config.task import Outcome, Task
from ehrpipe.model.behrt.distributed import (
    TrainingSpec,
    World,
    is_follower,
    leading,
    with_followers,
)
from ehrpipe.tensors.loader import Loader, ShardGroup, ShardGroups
from tests.model.models import TINY, history_of
from tests.tensors.cohorts import prepare, random_subjects

MORTALITY = Task("mortality", Outcome(event="death"), (30, 365))


def torchrun(folder, *jobs):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, *meeting, "-m", "tests.model.launched", folder, *(j.to_json() for j in jobs)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    steps = [(folder / f"steps-{rank}").read_text().splitlines() for rank in (0, 1)]
    return done.stdout, *([line.split(" ") for line in lines] for lines in steps)


@pytest.mark.slow
def test_two_processes_share_each_epoch_in_equal_steps_and_keep_equal_weights(tmp_path):
    subjects = random_subjects(60)
    prepared = prepare(tmp_path, subjects)
    model, first = TINY, tmp_path / "pretrained"
    groups = ShardGroups(prepared, "train", model.window)
    # An odd number of batches leaves one process without a batch for the last step.
    loaders = {n: Loader(groups, ShardGroup.batch, batch_tokens=n) for n in range(30, 999)}
    budget = next(n for n, loader in loaders.items() if len(loader) % 2)
    steps = len(loaders[budget]) // 2 + 1
    training = TrainingSettings(
        epochs=2, pretraining_epochs=1, batch_tokens=budget, device="cpu", cross_validate=False
    )

    output, leader, follower = torchrun(
        tmp_path,
        TrainingSpec(prepared, model, training, first / "c", pretrains=True),
        TrainingSpec(prepared, model, training, tmp_path / "c", MORTALITY, first),
    )

    assert (output.count("in 2 processes"), output.count("Epoch 2 of")) == (2, 1)
    assert len(leader) == len(follower) == 3 * steps
    assert [weights for weights, _ in leader] == [weights for weights, _ in follower]
    last_epoch = ",".join(labels for _, labels in leader[-steps:] + follower[-steps:] if labels)
    splits = [subject.split for subject in subjects for _ in subject.visits]
    expected = [index for index, split in enumerate(splits) if split == "train"]
    assert sorted(map(int, last_epoch.split(","))) == expected
    assert len(history_of(tmp_path)["epochs"]) == 2


@pytest.mark.slow
def test_followers_are_dismissed_when_there_is_nothing_to_train(tmp_path):
    assert torchrun(tmp_path) == ("", [], [])


def test_without_a_launcher_a_process_trains_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    spec = TrainingSpec(prepare(tmp_path, []), TINY, TrainingSettings(), tmp_path)
    with leading(), with_followers(spec) as world:
        assert (is_follower(), world) == (False, World(0, 1))


def test_a_job_survives_the_trip_to_a_follower(tmp_path):
    spec = TrainingSpec(
        prepare(tmp_path, []), TINY, TrainingSettings(seed=3), tmp_path, MORTALITY, tmp_path, True
    )
    assert TrainingSpec.from_json(spec.to_json()) == spec
