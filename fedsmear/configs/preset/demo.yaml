# @package _global_
# Small, and from random weights, so that nothing is downloaded. For synthetic cells.
backbones: [resnet18@4, tf_efficientnetv2_b0@4, mobilenetv2_100@4]
pretrained: false
partition: stain
image:
  size: 32
train:
  rounds: 10
  lr: 3e-3
