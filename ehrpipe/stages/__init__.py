"""Stages, and the order in which they run."""
