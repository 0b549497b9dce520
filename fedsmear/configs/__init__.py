"""Settings: a typed schema, presets and their composition."""
