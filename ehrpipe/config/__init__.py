"""Settings: the YAML grammar, presets and tasks."""
