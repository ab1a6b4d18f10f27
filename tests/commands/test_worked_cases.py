"""Data whose answers were worked out apart from this code."""

import shutil

import polars as pl
import pytest
import torch

from tests.deliveries import CASES, ROOT, checks, outcomes, refused, run, validate

EXPECTED = CASES / "clinic-expected"


@pytest.mark.parametrize("task", ["mortality", "readmission"])
@pytest.mark.parametrize("case", ["clinic", "clinic-spreadsheet"])
def test_the_clinic_gives_the_worked_answers(case, task, tmp_path):
    result = validate(CASES / case, tmp_path, task=task)
    tokens = pl.read_csv(EXPECTED / "tokens.csv", schema_overrides={"subject_id": pl.String})
    assert result.tokens().select(tokens.columns).rows() == tokens.rows()
    labels = pl.read_csv(EXPECTED / "labels.csv", schema_overrides={"subject_id": pl.String})
    assert outcomes(result) == labels.filter(task=task).drop("task").rows()
    ledger = {
        (table, outcome, count)
        for table, rows in result.summary["ledger"].items()
        for outcome, count in ({"kept": rows["kept"]} | rows["set_aside"]).items()
    }
    assert ledger == set(pl.read_csv(EXPECTED / "ledger.csv").rows())


@pytest.mark.parametrize("case", ["clinic", "clinic-spreadsheet"])
def test_the_clinic_fails_at_the_default_limit(case, tmp_path):
    message = refused(CASES / case, tmp_path, "validation.max_faulty_share=0.01")
    assert "faulty_rows:diagnoses: 5 of 16 rows" in message
    assert not (tmp_path / "store" / "shards").exists()


def test_the_data_may_be_a_zip_with_its_config(tmp_path):
    archive = shutil.make_archive(tmp_path / "clinic", "zip", CASES, "clinic")
    assert (
        validate(archive, tmp_path / "a")
        .tokens()
        .equals(validate(CASES / "clinic", tmp_path / "b").tokens())
    )


def test_three_visits_flatten_to_four_aligned_tensors(clinic, tmp_path):
    result = run("prepare", clinic, tmp_path / "out", "splits={tuning: 0, held_out: 0}")
    (batch,) = result.batches("train", batch_size=4)
    names = dict(result.tokens().select("code_id", "code").rows())
    row = int(batch.attention_mask.sum(1).argmax())
    spelled = [names[code].removeprefix("DX//") for code in batch.codes[row].tolist()]
    assert spelled == ["250.00", "401.9", "E11.9", "250.00", "428.0", "428.0"]
    assert batch.ages[row].tolist() == [62, 62, 62, 62, 62, 63]
    assert batch.visit_ids[row].tolist() == [0, 0, 0, 1, 1, 2]
    assert batch.attention_mask[row].tolist() == [1] * 6
    padding = batch.attention_mask == 0
    assert int(padding.sum()) == 13
    assert not torch.stack([batch.codes, batch.ages, batch.visit_ids])[:, padding].any()


def label_counts(result):
    events = result.labels()["event"]
    return len(events), int((events == 1).sum()), int((events == 2).sum())


@pytest.mark.parametrize(
    ("name", "counts", "mortality", "readmission"),
    [
        # Two discharges are followed within minutes by a transfer, which is no readmission.
        ("mimic-iv-demo", (100, 31, 275), (260, 52, 0), (257, 50, 6)),
        # One fatal stay has its death a day after its discharge, which is still no landmark.
        ("mimic-iii-demo", (100, 100, 129), (89, 28, 0), (89, 11, 9)),
        ("synthea", (111, 11, 7573), (7556, 110, 0), None),
        ("mimic-iv-demo-omop", (100, 15, 852), None, None),
        ("mimic-iv-demo-meds", (20, 4), None, None),
        ("desynpuf", (116_352, 5461, 66_705), None, None),
    ],
)
@pytest.mark.slow
def test_public_data_gives_its_reference_values(
    public_data, tmp_path, name, counts, mortality, readmission
):
    config = ROOT / "examples" / "desynpuf.yaml" if name == "desynpuf" else None
    settings = []
    if name == "mimic-iv-demo-omop":  # its observation periods end with each subject's last visit
        assert "follow_up_at_last_visit: 8" in refused(public_data / name, tmp_path)
        settings = ["source.follow_up_ends=last_record"]
    result = validate(public_data / name, tmp_path, *settings, config=config)
    summary, ledger = result.summary, result.summary["ledger"]
    assert (summary["subjects"], summary["deaths"], summary["visits"])[: len(counts)] == counts
    for rows in ledger.values():
        assert rows["read"] == rows["kept"] + sum(rows["set_aside"].values())
    assert mortality in (None, label_counts(result))
    details = DETAILS.get(name, lambda _: None)
    details(result)
    if readmission:
        assert (
            label_counts(validate(public_data / name, tmp_path, task="readmission")) == readmission
        )


def mimic_iv(result):
    ledger, tokens = result.summary["ledger"], result.tokens()
    read = [ledger[table]["read"] for table in ("diagnoses", "procedures", "prescriptions", "labs")]
    assert read == [4506, 722, 18_087, 107_727]
    assert (ledger["procedures"]["kept"], ledger["labs"]["set_aside"]["after_death"]) == (667, 3)
    assert ledger["labs"]["set_aside"]["duplicate"] == 81  # the same value, stored at the same time
    diagnoses = tokens.filter(pl.col("code").str.starts_with("DX//"))
    assert (len(diagnoses), diagnoses["code"].n_unique()) == (4506, 1474)
    assert diagnoses["description"].null_count() == 0


def synthea(result):
    assert result.summary["ledger"]["visits"]["set_aside"] == {"filtered": 11}
    assert checks(result.summary)["telling_history"][0] == "warn"


def omop(result):
    assert checks(result.summary)["follow_up_at_last_visit"] == ("warn", 85, 85)


def meds(result):
    assert result.summary["ledger"]["events"]["read"] == 112_174
    assert result.summary["rows"]["read"] == 112_174 + result.summary["ledger"]["splits"]["read"]
    assert result.summary["cohort"]["all"]["female"] == 8
    assert checks(result.summary)["supplied_splits"] == ("warn", 20, 20)
    assert "train" in result.labels()["split"]
    assert not result.tokens()["code"].str.contains("DIED|MEDS_").any()


def desynpuf(result):
    assert result.summary["ledger"]["visits"]["read"] == 66_773


DETAILS = {
    "mimic-iv-demo": mimic_iv,
    "synthea": synthea,
    "mimic-iv-demo-omop": omop,
    "mimic-iv-demo-meds": meds,
    "desynpuf": desynpuf,
}
