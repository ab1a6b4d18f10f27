"""What each process runs under torchrun: `-m tests.model.launched FOLDER [JOB]`."""

import hashlib
import logging
import os
import sys
from pathlib import Path

from ehrpipe.model.behrt.distributed import TrainingSpec, is_follower, leading
from ehrpipe.model.behrt.optimiser import Optimiser
from ehrpipe.model.behrt.training import follow, train_networks

steps = []
real_step = Optimiser.step


def recorded_step(self, batch, number, scale):
    result = real_step(self, batch, number, scale)
    weights = b"".join(p.detach().numpy().tobytes() for p in self.objective.parameters())
    has_labels = scale and type(batch) is tuple  # survival training has a batch for each network
    labels = ",".join(map(str, batch[0].label_index.tolist())) if has_labels else ""
    steps.append(f"{hashlib.sha256(weights).hexdigest()} {labels}\n")
    return result


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    Optimiser.step = recorded_step
    if is_follower():
        follow()
    else:
        with leading():
            for spec in map(TrainingSpec.from_json, sys.argv[2:]):
                spec.checkpoints.parent.mkdir(exist_ok=True)
                train_networks(spec, spec.checkpoints.parent)
    Path(sys.argv[1], f"steps-{os.environ['RANK']}").write_text("".join(steps))
