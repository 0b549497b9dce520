"""A lab's half of a classification study: a handler for each request."""
