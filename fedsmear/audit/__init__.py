"""Attacks on the user's own model and protocol. One that fails is never proof of privacy."""
