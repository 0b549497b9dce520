# @package _global_
backbones: [resnet18@16]
heads:
  kinds: [xgboost]
