"""Mechanisms, accounting, the ledger and secure aggregation. Nothing here knows of Flower."""
