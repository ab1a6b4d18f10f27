"""The clinical rules: subjects, visits, events and tokens."""
