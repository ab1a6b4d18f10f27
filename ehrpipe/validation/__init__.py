"""Runs the schemas, the leak audit and the drift checks."""
