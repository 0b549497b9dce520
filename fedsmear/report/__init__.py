"""Scores that add up, and the files that show them."""
