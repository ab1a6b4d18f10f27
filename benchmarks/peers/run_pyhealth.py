"""PyHealth from raw tables to tensors: one sample per subject, of the whole history.

    python run_pyhealth.py prepare|load DATA OUT

`load` times the loader on what `prepare` cached in OUT.
"""

import os
import sys
from pathlib import Path

# Before the imports, which read them: no version check, no model hub, no cloud credentials.
os.environ.update(
    LITDATA_DISABLE_VERSION_CHECK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)

import polars as pl
from loader_rate import BATCH_SIZE, MAX_TOKENS, print_rate
from pyhealth.datasets import BaseDataset, get_dataloader
from pyhealth.tasks import BaseTask

TABLES = ["patients", "admissions", "diagnoses_icd", "procedures_icd", "prescriptions"]
CODE = pl.coalesce(
    pl.format("DX//ICD{}//{}", "diagnoses_icd/icd_version", "diagnoses_icd/icd_code"),
    pl.format("PR//ICD{}//{}", "procedures_icd/icd_version", "procedures_icd/icd_code"),
    pl.format("RX//{}", "prescriptions/drug"),
)


class WholeHistory(BaseTask):
    task_name = "whole_history"
    input_schema = {"codes": "sequence"}  # noqa: RUF012
    output_schema = {"died": "binary"}  # noqa: RUF012

    def __call__(self, patient):
        # As a frame: PyHealth's event objects are far slower.
        events = patient.get_events(return_df=True)
        codes = events.select(CODE.drop_nulls().tail(MAX_TOKENS)).to_series().to_list()
        died = int(any(events["patients/dod"].drop_nulls()))
        return [{"patient_id": patient.patient_id, "codes": codes, "died": died}] if codes else []


def main(step: str, data: str, out: str) -> None:
    dataset = BaseDataset(
        root=str(Path(data).resolve()),
        tables=TABLES,
        config_path=str(Path(__file__).with_name("pyhealth.yaml")),
        cache_dir=out,
        num_workers=os.cpu_count(),
    )
    samples = dataset.set_task(WholeHistory())
    print(f"{len(samples)} samples")
    if step == "load":
        loader = get_dataloader(samples, BATCH_SIZE, shuffle=True)
        print_rate(loader, lambda batch: len(batch["codes"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
