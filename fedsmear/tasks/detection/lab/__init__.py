"""A lab's half of a detection study: a handler for each request."""
