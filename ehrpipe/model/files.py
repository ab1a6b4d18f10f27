"""The files of a bundle, for code that must not import torch."""

WEIGHTS, CONFIG, HISTORY = "model.safetensors", "config.json", "history.json"
