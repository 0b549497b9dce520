# @package _global_
# Patient-level differential privacy on a 2-core CPU. Noise grows with what is trained, so only a head is.
backbones: [resnet18@4]
privacy:
  epsilon: 8
