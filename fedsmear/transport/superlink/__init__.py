"""Flower's SuperLink at the coordinator, behind TLS and our own authentication."""
