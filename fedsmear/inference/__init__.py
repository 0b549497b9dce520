"""Using a saved bundle on the machine that holds the images."""
