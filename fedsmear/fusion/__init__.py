"""Calibration and the choice of fusion weights: arrays in, arrays out."""
