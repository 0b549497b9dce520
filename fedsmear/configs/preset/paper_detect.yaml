# @package _global_
# The detector paper's YOLOv5 at full size, on whole fields of 416 pixels, with flips. It wants a GPU.
task: detect
detect:
  depth: 1.33
  width: 1.25
image:
  size: 416
  colour: plain
train:
  rounds: 165
  local_epochs: 1
  batch_size: 16
  lr: 1e-3
  patience: null
augment:
  rotation: 0
  affine: 0
  colour: 0
