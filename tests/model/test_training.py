import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ehrpipe.errors import DataError, UsageError
from ehrpipe.model.behrt import epochs
from ehrpipe.model.behrt.optimiser import Optimiser
from ehrpipe.model.behrt.predictor import BehrtPredictor
from ehrpipe.model.behrt.survival import SurvivalLoss
from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.vocabulary import EMPTY
from tests.model.models import (
    TINY,
    TOKENS,
    bytes_of,
    every_visit,
    history_of,
    pretrained,
    survival_batch,
    trained,
)
from tests.tensors.cohorts import Subject, Visit, prepare, random_subjects, shard_of, with_details

SUBJECTS = with_details(random_subjects(60))
NETWORK_FILES = {"model.safetensors", "config.json", "vocabulary.json", "history.json"}


@pytest.fixture
def prepared(tmp_path):
    return prepare(tmp_path / "prepared", SUBJECTS)


def encoder_of(saved):
    weights = load_file(saved / "model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights) if "encoder." in name])


def fail_at_step(monkeypatch, count, error):
    step, calls = Optimiser.step, itertools.count(1)

    def failing(*arguments):
        if next(calls) == count:
            raise error
        return step(*arguments)

    monkeypatch.setattr(Optimiser, "step", failing)


def test_the_same_job_gives_the_same_bytes_and_another_seed_does_not(tmp_path, prepared):
    first, second = (bytes_of(trained(tmp_path / name, prepared)) for name in "ab")
    assert first == second
    assert set(first) - {"blend.json", "calibration.json"} == NETWORK_FILES
    other = bytes_of(trained(tmp_path / "c", prepared, seed=1))
    assert other["model.safetensors"] != first["model.safetensors"]


def test_held_out_subjects_have_no_part_in_the_model(tmp_path, prepared):
    others = prepare(tmp_path / "others", [s for s in SUBJECTS if s.split != "held_out"])
    folders = [
        trained(tmp_path / name, data, epochs=1, cross_validate=True)
        for name, data in (("a", prepared), ("b", others))
    ]
    assert bytes_of(folders[0]) == bytes_of(folders[1])


def test_training_leaves_the_callers_random_state_alone(tmp_path, prepared):
    before = torch.get_rng_state()
    Scorer(trained(tmp_path / "b", prepared, start=pretrained(tmp_path / "a", prepared)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit", "model", "seconds_between_checkpoints", "settings"),
    [
        (trained, TINY, 0, {"cross_validate": True}),
        (trained, TINY, 300, {}),
        (pretrained, TINY, 0, {}),
        (pretrained, TOKENS, 0, {"batch_tokens": 160}),
    ],
)
def test_a_resumed_training_ends_with_the_same_bytes(
    tmp_path, prepared, monkeypatch, caplog, fit, model, seconds_between_checkpoints, settings
):
    settings = {"batch_tokens": 48, "epochs": 3} | settings
    undisturbed = bytes_of(fit(tmp_path / "a", prepared, model, **settings))
    monkeypatch.setattr(epochs, "CHECKPOINT_SECONDS", seconds_between_checkpoints)
    caplog.set_level("INFO")
    for _ in range(12):
        with monkeypatch.context() as patch:
            fail_at_step(patch, 8, KeyboardInterrupt)
            try:
                resumed = fit(tmp_path / "b", prepared, model, **settings)
                break
            except KeyboardInterrupt:
                continue
    assert any("Resuming" in line for line in caplog.messages)
    assert bytes_of(resumed) == undisturbed


def test_a_damaged_checkpoint_is_not_used(tmp_path, prepared, caplog):
    expected = bytes_of(trained(tmp_path, prepared))
    path = tmp_path / "checkpoints" / "checkpoint"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    caplog.set_level("INFO")
    assert bytes_of(trained(tmp_path, prepared)) == expected
    assert not any("Resuming" in line for line in caplog.messages)


def test_a_checkpoint_with_other_steps_is_not_used(tmp_path, prepared):
    trained(tmp_path / "a", prepared, batch_tokens=32)
    assert bytes_of(trained(tmp_path / "a", prepared)) == bytes_of(
        trained(tmp_path / "b", prepared)
    )


def test_training_stops_once_tuning_worsens_and_keeps_the_best_epoch(tmp_path):
    def subjects(split, dies):
        return [Subject([Visit([c], label=(30.0, int(c == dies)))], split) for c in (5, 6)] * 20

    prepared = prepare(tmp_path, subjects("train", dies=5) + subjects("tuning", dies=6))
    saved = trained(tmp_path, prepared, epochs=30, patience=2, batch_tokens=8)
    history = history_of(saved)
    losses = [epoch["tuning_loss"] for epoch in history["epochs"]]
    assert len(losses) == history["best_epoch"] + 2 < 30
    assert min(losses) == losses[history["best_epoch"] - 1]
    assert tuning_loss_of(saved, prepared) == pytest.approx(min(losses), abs=1e-6)


def tuning_loss_of(saved, prepared):
    objective = SurvivalLoss(BehrtPredictor.load(saved, "cpu").networks).eval()
    loss, landmarks = objective(survival_batch(prepared, TINY, "tuning"))
    return loss.item() / landmarks


@pytest.mark.parametrize(
    ("label", "codes"),
    [((0.0, 0), [5]), ((30.0, 0), [EMPTY]), ((0.0, 1), [EMPTY]), ((2.0, 2), [5])],
)
def test_one_landmark_and_no_tuning_still_give_a_model(tmp_path, label, codes):
    subjects = [Subject([Visit(codes, label=label)])]
    prepared = prepare(tmp_path, subjects, shards=3, horizons_days=(30,), causes=2)
    saved = trained(
        tmp_path,
        prepared,
        epochs=3,
        cross_validate=None,
        start=pretrained(tmp_path / "a", prepared),
    )
    history = history_of(saved)
    assert [epoch["tuning_loss"] for epoch in history["epochs"]] == [None] * 3
    assert history["best_epoch"] == 3
    assert 0 < Scorer(saved).risks(shard_of(subjects), np.array([0]))[0, 0] <= 1


def test_a_train_split_without_landmarks_is_a_data_error(tmp_path):
    subjects = [Subject([Visit([5])]), Subject([Visit([5], label=(3.0, 1))], "tuning")]
    with pytest.raises(DataError, match="no landmark"):
        trained(tmp_path, prepare(tmp_path, subjects))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_cuda_is_an_error_and_auto_says_what_it_chose(tmp_path, prepared, caplog):
    with pytest.raises(UsageError, match=r"training\.device=cpu"):
        trained(tmp_path, prepared, device="cuda")
    caplog.set_level("INFO")
    trained(tmp_path, prepared, device="auto")
    assert "on the CPU (no GPU found)" in caplog.messages[0]


def test_running_out_of_memory_names_the_setting_to_lower(tmp_path, prepared, monkeypatch):
    fail_at_step(monkeypatch, 1, torch.OutOfMemoryError())
    with pytest.raises(UsageError, match=r"training\.batch_tokens=300"):
        trained(tmp_path, prepared, batch_tokens=600)


def test_masked_code_pretraining_learns_the_codes(tmp_path):
    pairs = [Subject([Visit([5 + i, 20 + i], label=(9.0, 0))]) for i in range(8)] * 20
    prepared = prepare(tmp_path, pairs + [replace(s, split="tuning") for s in pairs])
    saved = pretrained(
        tmp_path, prepared, TOKENS, pretraining_epochs=20, patience=20, batch_tokens=80
    )
    losses = [e["tuning_loss"] for e in history_of(saved)["epochs"]]
    # Knowing the position alone leaves eight candidates; the other code of the pair leaves one.
    assert min(losses) < 0.75 * np.log(8)


@pytest.mark.parametrize("frozen", [False, True])
def test_an_encoder_carries_over_to_another_task_frozen_or_tuned(tmp_path, prepared, frozen):
    source = trained(tmp_path / "a", prepared, seed=5)
    other_task = replace(prepared, task="readmission", horizons_days=(400,), outcome_causes=(2,))
    saved = trained(tmp_path / "b", other_task, start=source, freeze_encoder=frozen)
    change = (encoder_of(saved) - encoder_of(source)).abs().max()
    assert change < 0.5  # a fresh encoder's code vectors would differ by several units
    before, after = (load_file(folder / "model.safetensors") for folder in (source, saved))
    assert {before[n].equal(after[n]) for n in before if n.startswith("fold0.encoder.")} == {frozen}
    shard = shard_of(SUBJECTS)
    assert Scorer(saved).risks(shard, every_visit(shard)).std() > 0
    assert str(tmp_path).encode() not in b"".join(bytes_of(saved).values())


def test_an_encoder_over_tokens_of_another_vocabulary_or_shape_is_refused(tmp_path, prepared):
    source = trained(tmp_path / "a", prepared, TOKENS)
    other = prepare(tmp_path / "other", SUBJECTS, vocabulary_size=41)
    with pytest.raises(UsageError, match="another vocabulary"):
        trained(tmp_path / "b", other, start=source)
    with pytest.raises(UsageError, match=r"model\.max_length=24"):
        trained(tmp_path / "b", prepared, replace(TINY, max_length=32), start=source)
