# @package _global_
# Cells in thin-film fields on a 2-core CPU: YOLOv5n from scratch, on small crops of half-size fields.
task: detect
image:
  size: 128
  scale: 0.5
train:
  rounds: 24
  local_epochs: 10
  batch_size: 16
  lr: 3e-3
  weight_decay: 0.05
  patience: null
augment:
  affine: 0.15
  colour: 0.1
privacy:
  sample_rate: 0.06
