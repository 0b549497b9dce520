"""Finding cells in fields with a YOLO detector."""
