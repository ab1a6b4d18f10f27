"""A file for each command. Those that read a delivery are planned first, and then run."""
