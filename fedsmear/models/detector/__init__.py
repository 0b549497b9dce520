"""The YOLO detector: its network, matching boxes, and its bundle."""
