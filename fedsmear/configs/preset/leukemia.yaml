# @package _global_
# Leukaemia fields on a 2-core CPU. Chromatin needs every pixel, and colour carries signal, so augmentation is mild.
# The rate is low because on so few images a higher one spoils the features for the heads.
backbones: [tf_efficientnetv2_b0@16, mobilenetv2_100@16]
heads:
  kinds: [xgboost, logistic_regression, svm]
  only: true
  grid:
    xgboost: [2]
image:
  size: 224
  colour: plain
train:
  rounds: 4
  local_epochs: 0.25
  min_steps: 1
  batch_size: 8
  lr: 1e-4
  head_lr_scale: 200
  balance: true
augment:
  rotation: 0
  affine: 0
  colour: 0.03
  noise: 0
  erasing: 0
fusion:
  tta: true
