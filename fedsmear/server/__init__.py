"""The coordinator. It asks questions, adds up the answers and never opens an image."""
