"""The output folder: atomic, content-keyed entries and run records."""
