# @package _global_
# The fusion paper's best pair, whole and at full size. It wants a GPU.
backbones: [EfficientNetV2S, ConvNeXtLarge]
image:
  size: 224
  colour: plain
train:
  rounds: 30
  local_epochs: 1
  lr: 1e-4
