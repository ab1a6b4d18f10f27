"""Metrics under censoring and competing risks, and baselines."""
