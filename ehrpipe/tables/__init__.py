"""The clinical rules: subjects, visits, events, tokens and labels."""
