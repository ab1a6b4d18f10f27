"""One file a stage. `graph.py` gives their order."""
