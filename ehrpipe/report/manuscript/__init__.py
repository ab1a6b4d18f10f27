"""The tables, figures and checklist that `export-study` writes."""
