"""Reading box labels: YOLO text, Pascal VOC, COCO and IML-Malaria. Nothing is written or run."""
