"""XGBoost and the classical heads: their models, and the algorithms that fit them from sums over the labs.

A module here that defines a `HeadKind` adds a head. See `kind.py`.
"""
