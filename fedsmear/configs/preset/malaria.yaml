# @package _global_
# Single red cells on a 2-core CPU. Three families, each cut where a parasite still has a place on its map.
backbones: [resnet18@8, tf_efficientnetv2_b0@16, mobilenetv2_100@16]
# The lowest validation loss in benchmarks/comparison.py.
strategy:
  name: scaffold
