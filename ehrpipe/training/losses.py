"""The loss of survival training. That of pretraining is in pretraining.py."""

from torch import Tensor, nn

from ehrpipe.model.behrt import Behrt
from ehrpipe.model.hazards import hazard_loss
from ehrpipe.tensors.batch import Batch


class SurvivalLoss(nn.Module):
    """Gives the loss summed over a batch's landmarks, and their number."""

    def __init__(self, model: Behrt) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> tuple[Tensor, int]:
        edges = self.model.edges
        batch = batch.to(edges.device)
        logits = self.model(batch.inputs, batch.landmark_rows, batch.landmark_visits)
        return hazard_loss(logits, batch.duration_days, batch.event, edges).sum(), len(logits)
