"""What users keep: conversations in SQLite, presets in YAML."""
