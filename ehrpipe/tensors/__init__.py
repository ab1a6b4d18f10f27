"""The shard format, windows, and batches with their contract."""
