"""The stage stands in model/behrt/training.py."""

from ehrpipe.model.behrt.training import Machine, checkpoints, train

__all__ = ["Machine", "checkpoints", "train"]
