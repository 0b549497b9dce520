"""Backbones, members and the saved bundle."""
