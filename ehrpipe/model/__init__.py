"""The survival models, how they are stored, and how they score."""
