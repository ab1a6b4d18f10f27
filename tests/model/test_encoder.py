from dataclasses import replace

import numpy as np
import pytest
import torch

from ehrpipe.config.model import SIZES, ModelSettings, TrainingSettings, network_settings
from ehrpipe.model.behrt.building_blocks import Dropout, Transformer
from ehrpipe.model.behrt.masked_codes import hide_codes
from ehrpipe.model.behrt.token_encoder import MAX_VISITS
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import DEFAULTS, INPUTS
from ehrpipe.tensors.vocabulary import EMPTY, IN_PROGRESS, MASK
from ehrpipe.tensors.windows import pad_windows, plan_windows
from tests.model.models import EVERY_MODEL, TINY, TOKENS, random_model
from tests.tensors.cohorts import Subject, Visit, random_subjects, shard_of, with_details

OPTIONAL = [name for name in INPUTS if name in DEFAULTS]


def inputs_of(subjects, settings):
    shard = shard_of(subjects)
    windows = plan_windows(shard, settings.window)
    return Inputs.of(pad_windows(shard, windows, np.arange(len(windows))))


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_garbage_under_mask_0_changes_no_output_and_no_gradient(settings):
    model, clean = random_model(settings), inputs_of(with_details(random_subjects(6)), settings)
    padding = clean.attention_mask == 0
    present = model.encoder(clean).visit_mask
    no_trait = clean.trait_mask == 0
    assert padding.any() and no_trait.any() and not present.all()

    def spoilt(tensor):
        return torch.where(padding, torch.randint_like(tensor, -(10**6), 10**6), tensor)

    dirty = clean.replace(
        codes=spoilt(clean.codes),
        ages=spoilt(clean.ages),
        visit_ids=spoilt(clean.visit_ids),
        gap_days=clean.gap_days.masked_fill(~present, torch.inf),
        values=clean.values.masked_fill(clean.value_mask[..., None] == 0, torch.nan),
        value_mask=spoilt(clean.value_mask),
        counts=spoilt(clean.counts),
        elapsed_days=clean.elapsed_days.masked_fill(padding, torch.nan),
        stay_days=clean.stay_days.masked_fill(~present, torch.nan),
        visit_kinds=clean.visit_kinds.masked_fill(~present, 10**6),
        trait_codes=clean.trait_codes.masked_fill(no_trait, -7),
        trait_values=clean.trait_values.masked_fill(no_trait, torch.nan),
    )

    def outcome(inputs):
        logits = model(inputs, *present.nonzero().T)
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    torch.testing.assert_close(outcome(dirty), outcome(clean), rtol=0, atol=0)


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_a_row_that_is_all_padding_has_no_visit_and_no_nan(settings):
    inputs = inputs_of(random_subjects(2), settings)
    inputs.attention_mask[0] = 0
    encoded = random_model(settings).encoder(inputs)
    assert all(part is None or part.isfinite().all() for part in encoded)
    assert not encoded.visit_mask[0].any()


@pytest.mark.parametrize(
    ("attention", "reached"),
    [("visit_causal", [0, 0, 1, 1, 1]), ("full", [1] * 5), ("hierarchical", [0, 0, 1, 1, 0])],
)
def test_a_code_reaches_only_the_tokens_its_attention_allows(attention, reached):
    model = random_model(replace(TINY, attention=attention))
    inputs = inputs_of([Subject([Visit([5, 6]), Visit([7, 8]), Visit([9])])], TOKENS)
    changed = inputs.replace(codes=torch.tensor([[5, 6, 7, 20, 9]]))
    moved = model.encoder(inputs).tokens != model.encoder(changed).tokens
    assert moved[0].any(1).int().tolist() == reached


def test_visits_past_the_embedding_table_stay_apart():
    count = MAX_VISITS + 5
    settings = replace(TOKENS, max_length=count)
    inputs = inputs_of([Subject([Visit([5 + i % 30]) for i in range(count)])], settings)
    encoded = random_model(settings).encoder(inputs)
    torch.testing.assert_close(encoded.visits, encoded.tokens)


@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("sex_embedding", "sex"),
        ("gap_embedding", "gap_days"),
        *(("whole_record", name) for name in (*OPTIONAL, "value_mask", "trait_mask")),
    ],
)
def test_an_input_beyond_the_four_tensors_matters_only_when_asked_for(setting, name, wanted):
    settings = replace(TINY, **{setting: wanted})
    encoder, inputs = (
        random_model(settings).encoder,
        inputs_of(with_details(random_subjects(3)), settings),
    )
    changed = inputs.replace(**{name: torch.zeros_like(getattr(inputs, name))})
    assert torch.equal(encoder(inputs).visits, encoder(changed).visits) != wanted


def test_dropout_acts_in_training_alone():
    encoder, inputs = random_model(TINY).encoder, inputs_of(random_subjects(2), TINY)
    assert encoder(inputs).visits.equal(encoder(inputs).visits)
    assert not encoder.train()(inputs).visits.equal(encoder(inputs).visits)


def test_dropout_drops_its_share_at_every_place_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.25)(torch.ones(20_001, 7))
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    for byte in range(8):
        assert (dropped.flatten()[byte::8] == 0).float().mean() == pytest.approx(0.25, abs=0.015)


def test_pretraining_hides_some_ordinary_codes_and_no_special_one():
    torch.manual_seed(0)
    codes = torch.randint(0, 40, (200, 100))
    hidden, positions = hide_codes(codes, 40)
    assert (codes.flatten()[positions] >= 5).all()
    assert set((hidden != codes).flatten().nonzero()[:, 0].tolist()) <= set(positions.tolist())
    assert len(positions) / (codes >= 5).sum() == pytest.approx(0.15, abs=0.01)
    assert (hidden.flatten()[positions] == MASK).float().mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        (ModelSettings, "max_length", 3),
        (ModelSettings, "max_length", 1_000_000_000),
        (ModelSettings, "dropout", 1.0),
        (ModelSettings, "pooling", "median"),
        (TrainingSettings, "epochs", 0),
        (TrainingSettings, "learning_rate", float("nan")),
        (TrainingSettings, "batch_tokens", 0),
        (TrainingSettings, "seed", -1),
    ],
)
def test_a_bad_setting_is_refused_by_name(section, name, value):
    with pytest.raises(ValueError, match=f"^{name}: "):
        section(**{name: value})


def test_random_weights_cannot_be_frozen():
    with pytest.raises(ValueError, match=r"^freeze_encoder: "):
        TrainingSettings(freeze_encoder=True, pretraining_epochs=0)


@pytest.mark.parametrize(
    ("model", "objective", "encoder"),
    [
        ({}, None, "steps"),
        ({}, "masked_codes", "visit_causal"),
        ({"pooling": "cls"}, None, "visit_causal"),
        ({"whole_record": False}, None, "visit_causal"),
        ({"attention": "full"}, "masked_codes", "full"),
    ],
)
def test_tokens_attend_where_a_setting_needs_them_to(model, objective, encoder):
    training = TrainingSettings(pretraining_objective=objective)
    assert network_settings(ModelSettings(**model), training).encoder == encoder


def test_the_size_follows_the_data_and_the_device_up_to_100_million_weights():
    def size(steps, on_gpu):
        return ModelSettings().settled(steps, on_gpu=on_gpu).size

    assert [size(10**n, False) for n in (4, 6, 9)] == ["small", "base", "base"]
    assert [size(10**n, True) for n in (4, 7, 9)] == ["small", "medium", "huge"]
    with torch.device("meta"):
        weights = sum(w.numel() for w in Transformer(SIZES["huge"], 13, 0).parameters())
    assert weights == pytest.approx(92e6, rel=0.01)


def test_a_step_is_scored_alike_whatever_idle_steps_come_before_it():
    encoder, idle = random_model(TINY).encoder, Visit([EMPTY], gap_days=10, kind=IN_PROGRESS)
    first, last = Visit([5, 20], values={20: 1}), Visit([6, 20], gap_days=30, values={20: -1})
    plain = encoder(inputs_of([Subject([first, last])], TINY)).visits
    asked = [first, idle, idle, replace(last, gap_days=10)]
    with_idle = encoder(inputs_of([Subject(asked)], TINY)).visits
    torch.testing.assert_close(with_idle[:, [0, 3]], plain)
    assert not torch.allclose(with_idle[:, 1], with_idle[:, 2], atol=1e-3)
