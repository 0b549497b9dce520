"""Fitting heads from sums. No feature vector is asked for."""
