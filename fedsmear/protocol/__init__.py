"""Requests and replies: all that the two sides share about the wire."""
