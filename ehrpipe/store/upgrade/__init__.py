"""Turns what an older release stored into what this one stores, in memory, as it is loaded."""
