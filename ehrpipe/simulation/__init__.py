"""Simulated cohorts with a known hazard."""
