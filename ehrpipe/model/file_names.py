"""The files of a stored model, for code that must not import torch."""

WEIGHTS, CONFIG, HISTORY = "model.safetensors", "config.json", "history.json"
BLEND, CALIBRATION = "blend.json", "calibration.json"
SITE_RATES = "site-rates.json"  # only in a model that was recalibrated
