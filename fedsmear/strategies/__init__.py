"""Aggregation, one algorithm a file."""
