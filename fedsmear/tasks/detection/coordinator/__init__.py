"""The coordinator's half of a detection study: a runner for each stage."""
