"""The coordinator across machines: its folder, its SuperLink, and studies run through it."""
