"""Classifying single cells or whole fields: backbones, heads and their fusion."""
