"""All of Flower: the codec, the two apps and the runtimes that carry their messages."""
