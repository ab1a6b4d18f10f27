"""Each archive holds simulated tables and what a release made of them. Never write one again."""

import shutil

import polars as pl
import pytest

from ehrpipe import models, open_run, train
from ehrpipe.commands import upkeep
from ehrpipe.commands.inspect import trace
from ehrpipe.store.folder import Folder
from tests.deliveries import CASES, predicted

pytestmark = pytest.mark.slow


def assert_gives_the_stored_risks(folder, model):
    predicted(folder / "data", folder / model, folder / "again.parquet")
    again = pl.read_parquet(folder / "again.parquet")["risk_365d"].to_list()
    stored = open_run(folder / "out").predictions()["risk_365d"].to_list()
    assert again == pytest.approx(stored, abs=1e-5)


@pytest.mark.parametrize("version", ["1", "2", "2-streams"])
def test_a_folder_of_each_format_opens_whole(tmp_path, version):
    shutil.unpack_archive(CASES / f"format-{version}.zip", tmp_path)
    result = open_run(tmp_path / "out")
    assert upkeep.verify(Folder.open(tmp_path / "out"))[1] == []
    assert len(result.tokens()) == result.summary["tokens"] > 0
    assert len(result.labels()) == len(result.predictions()) >= result.summary["landmarks"] > 0
    assert sum(int(batch.attention_mask.sum()) for batch in result.batches("train")) > 0
    sections = dict(trace(tmp_path / "out", result.labels()["subject_id"][0]))
    assert len(sections["Source rows: diagnoses"]) > 0 and len(sections["Risk by landmark"]) > 0
    assert len(models(tmp_path / "out")) == 1
    assert_gives_the_stored_risks(tmp_path, "out")
    assert train(tmp_path / "out", settings=["training.seed=3"]).summary["stages"]["train"] == "ran"


def test_a_shared_model_of_format_2_keeps_its_risks(tmp_path):
    """It is a blend of all three families, with values, traits and two outcomes."""
    shutil.unpack_archive(CASES / "format-2.zip", tmp_path)
    assert_gives_the_stored_risks(tmp_path, "model.zip")
