# @package _global_
# Leukaemia fields on a 2-core CPU. Chromatin needs every pixel, and colour carries signal, so augmentation is mild.
backbones: [tf_efficientnetv2_b0@16, mobilenetv2_100@16]
heads:
  kinds: [xgboost, logistic_regression, svm]
  grid:
    xgboost: [2]
image:
  size: 224
  colour: plain
train:
  rounds: 8
  local_epochs: 0.25
  min_steps: 1
  batch_size: 8
  lr: 8e-4
  balance: true
augment:
  rotation: 0
  affine: 0
  colour: 0.03
  noise: 0
  erasing: 0
