"""The coordinator's half of a classification study: a runner for each stage."""
