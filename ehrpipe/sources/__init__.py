"""Raw files to typed rows, bucketed by subject."""
