from dataclasses import replace

from safetensors.torch import load_file

from tests.model.models import TINY, TOKENS, trained
from tests.tensors.cohorts import prepare, random_subjects, with_details


def test_a_frozen_encoder_learns_the_embeddings_that_it_gained_and_nothing_else(tmp_path):
    prepared = prepare(tmp_path / "prepared", with_details(random_subjects(60)))
    source = trained(tmp_path / "a", prepared, replace(TINY, whole_record=False))
    saved = trained(tmp_path / "b", prepared, TOKENS, start=source, freeze_encoder=True)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, saved))
    gained = after.keys() - before.keys()
    assert any(".result." in name for name in gained)
    assert all(after[name].any() for name in gained)
    assert all(before[name].equal(after[name]) for name in before if name.startswith("fold0.enc"))
