"""Prefect servers on loopback: a temporary one for a command, and `ehrpipe serve`."""
