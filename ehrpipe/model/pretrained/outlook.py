"""What the pretrained network expects of one subject: the risk of each code that is new to them."""

from pathlib import Path

import numpy as np
import torch

from ehrpipe.durations import in_words
from ehrpipe.errors import UsageError
from ehrpipe.model.behrt.borrowing import Source
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import Shard, record_at
from ehrpipe.tensors.windows import pad_windows, plan_windows


@torch.inference_mode()
def first_code_risks(folder: Path, shard: Shard, visit_index: int, days: float) -> dict[str, float]:
    """From the end of that step, with death competing. A mere group of codes is left out."""
    network = Source.load(folder).pretrained
    if network is None:
        raise UsageError(
            "This network was pretrained on masked codes, so it foretells nothing. Pretrain "
            "again with the default training.pretraining_objective and model.attention."
        )
    vocabulary, targets = network.vocabulary, network.targets
    if not 0 < days <= (longest := targets.edges_days[-1]):
        raise UsageError(
            f"days: give more than 0 and at most {in_words(longest)}, which is as far as the "
            "records of its pretraining reach."
        )
    record = record_at(shard, np.array([visit_index]))
    windows = plan_windows(record, network.settings.window)
    window, [visit_id] = windows.scoring(np.array([len(record.gap_days) - 1]))
    vectors = network.encoder(Inputs.of(pad_windows(record, windows, window))).visits
    risks = network.first_risks(vectors[:, visit_id], days)[0].tolist()

    had = np.unique(vocabulary.lineage[vocabulary.base_ids[record.codes]])
    left_out = {vocabulary.base_codes[base] for base in had}
    left_out.update(vocabulary.hierarchy.groups if vocabulary.hierarchy else ())
    by_code = zip(targets.codes, risks, strict=False)  # the kinds of visit and death come last
    return {code: risk for code, risk in by_code if code not in left_out}
