"""Reading box labels: YOLO text, Pascal VOC, COCO, LabelMe and IML-Malaria. Nothing is written or run."""
