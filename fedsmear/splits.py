"""The three splits, by name and by the number that arrays and a lab's records hold."""

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST, NO_SPLIT = range(4)
