"""Times meds-torch-data's loader on a tensorized cohort.

python load_meds.py TENSORS
"""

import sys

from loader_rate import BATCH_SIZE, MAX_TOKENS, print_rate
from meds_torchdata import MEDSPytorchDataset, MEDSTorchDataConfig
from torch.utils.data import DataLoader

if __name__ == "__main__":
    config = MEDSTorchDataConfig(
        tensorized_cohort_dir=sys.argv[1], max_seq_len=MAX_TOKENS, seq_sampling_strategy="to_end"
    )
    dataset = MEDSPytorchDataset(config, split="train")
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=dataset.collate)
    print_rate(loader, lambda batch: len(batch.code))
