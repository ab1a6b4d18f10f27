"""What a run found: its metrics and summary, and all that `open_run` gives."""
