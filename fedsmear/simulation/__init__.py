"""Simulated labs on one machine."""
