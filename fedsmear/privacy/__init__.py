"""Mechanisms, accounting, the ledger and secure sums. Nothing here knows of Flower."""
