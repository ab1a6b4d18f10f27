"""Fits a model to prepared shards."""
