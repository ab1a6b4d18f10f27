"""The BEHRT survival model and its training."""
